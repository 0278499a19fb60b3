"""Gives each replica its rows of each batch, and checks at every step that the workers' rows belong together.

Upstream, each worker keeps a part of its own stream, and rows are lost and repeated unless all streams are the same.
Here a step at which they are not gets its rows from the chief.
"""

from __future__ import annotations

import functools
import random
import secrets
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfx_flock.compat import composite
from tfx_flock.compat.names import DataParallel, Tracing
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras import random_state
from tfx_flock.frameworks.tensorflow import dataset_ops, datasets, workers
from tfx_flock.frameworks.tensorflow.data_parallel import must_be_exact, planning, rows, throughput
from tfx_flock.frameworks.tensorflow.data_parallel.divisions import Division, Share
from tfx_flock.frameworks.tensorflow.data_parallel.rows import Batch, BatchSpec
from tfx_flock.frameworks.tensorflow.tracing import UNSAVED_PREFIX

_POLICY = tf.data.experimental.AutoShardPolicy
_ORDER = f"{UNSAVED_PREFIX}_order"
_UNEVEN = (
    "Several workers cannot give one process's result here: the parts of a batch have different lengths, so its rows "
    "cannot be told apart. Give each replica whole batches of its own, with strategy.distribute_datasets_from_function."
)

_plain_divisions: list[Division] = []
"""One for each kind of batch, so that a function that takes an iterator is not traced for each dataset."""


def distribute(
    original: Callable[..., tf.distribute.DistributedDataset],
    strategy: tf.distribute.Strategy,
    dataset: tf.data.Dataset,
    options: tf.distribute.InputOptions | None = None,
) -> tf.distribute.DistributedDataset:
    peers = workers.spanned_by(strategy)
    if not (peers and tf.executing_eagerly()):
        return original(strategy, dataset, options)
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy == _POLICY.OFF:
        dataset_ops.reshuffle([dataset], random_state.draw_apart(peers.rank), until="shard")
    has_scalars = any(spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec) if rows.is_tensor(spec))
    if policy in (_POLICY.OFF, _POLICY.FILE) or has_scalars or not must_be_exact():
        return original(strategy, dataset, options)
    shards = (part for part in datasets.parts_of(dataset) if isinstance(part, DataParallel.shard.get()))
    outline = [int(dataset.cardinality()), *(int(DataParallel.shard_index.of(shard)) for shard in shards)]
    seed, *chiefs = peers.broadcast(list[int], lambda: [secrets.randbits(31), *outline])
    if outline != chiefs:
        raise ConfigError(
            f"This worker's dataset is not the chief's: its length and shard numbers are {outline}, not {chiefs}. "
            "Give every worker all the data, which is then divided for you. To divide it yourself, "
            "use strategy.distribute_datasets_from_function, or set the dataset's auto_shard_policy to OFF."
        )
    for variable in datasets.variables_of(dataset):
        if variable.name.startswith(_ORDER):
            variable.assign([seed, 0])
    division, source = planning.choose(peers, dataset) or (_plain_division(peers, dataset.element_spec), dataset)
    in_order = tf.data.Options()
    in_order.deterministic = True
    shared = SharedDataset(division, division.shares(source).with_options(in_order), outline[0])
    shared.seeds = random.Random(seed)
    return shared


def distribute_from_function(
    original: Callable[..., tf.distribute.DistributedDataset],
    strategy: tf.distribute.Strategy,
    dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    options: tf.distribute.InputOptions | None = None,
) -> tf.distribute.DistributedDataset:
    """Workers that make their own datasets and draw alike would all train on the same rows."""
    peers = workers.spanned_by(strategy)
    if not (peers and tf.executing_eagerly()):
        return original(strategy, dataset_fn, options)
    seeds = random_state.draw_apart(peers.rank)

    def in_own_order(context: tf.distribute.InputContext) -> tf.data.Dataset:
        dataset = dataset_fn(context)
        dataset_ops.reshuffle([dataset], seeds, until="shard")
        return dataset

    return original(strategy, in_own_order, options)


def shuffle_arrays_alike(original: Callable[..., tf.Tensor], value: tf.Tensor, **options: object) -> tf.Tensor:
    """Both Kerases shuffle arrays with a function of this name, which has no seed unless the user has set one."""
    graph = tf.compat.v1.get_default_graph()
    if getattr(graph, "name", None) != "Dataset_map_permutation" or options.get("seed"):
        return original(value, **options)
    with tf.init_scope(), tf.device("CPU:0"):  # `tf.Variable` would be mirrored inside a scope.
        order = Tracing.plain_variable.get()([secrets.randbits(31), 0], dtype=tf.int64, trainable=False, name=_ORDER)
    setattr(graph, _ORDER, order)  # A graph does not keep its variables alive.
    return tf.random.experimental.stateless_shuffle(value, order.assign_add([0, 1]))


def _plain_division(peers: workers.StrategyWorkers, spec: BatchSpec) -> Division:
    for division in _plain_divisions:
        if division.workers is peers and type(division.spec) is type(spec) and division.spec == spec:
            return division
    _plain_divisions.append(Division(peers, spec))
    return _plain_divisions[-1]


class Fetched(NamedTuple):
    """One step's input."""

    divided: Batch
    """For this worker's replicas."""
    all_rows: tf.Tensor
    source: object
    """On the chief, what its division makes the whole batch from."""
    is_even: tf.Tensor
    sent_bytes: tf.Tensor


class _Headers(NamedTuple):
    """What the workers have told each other of their shares."""

    are_alike: tf.Tensor
    has_more: tf.Tensor
    all_rows: tf.Tensor
    is_even: tf.Tensor


class _Shared(composite.Wrapper):
    """A dataset or an iterator whose `source` gives the elements of a division."""

    division: Division

    @functools.cached_property
    def element_spec(self) -> BatchSpec:
        return rows.for_replicas(self._replica_spec, self.division.workers.devices)

    @property
    def _replica_spec(self) -> BatchSpec:
        """A batch size that is known and divides evenly stays known, as stateful layers need."""
        peers, total = self.division.workers, rows.known_size(self.division.spec)
        size, odd = divmod(total or 0, peers.size * peers.devices)

        def divide(spec: tf.TypeSpec) -> BatchSpec:
            if not rows.is_tensor(spec):
                return spec
            # A part of another length must get as far as the refusal that explains it.
            return rows.resized(spec, size if size and not odd and rows.known_size(spec) == total else None)

        return tf.nest.map_structure(divide, self.division.spec)


class SharedDataset(_Shared, composite.DistributedDataset):  # type: ignore[misc]
    """A distributed dataset of a division's shares."""

    seeds: random.Random | None = None
    """The same on every worker. They keep the orders alike, however far each has read ahead in an earlier pass."""

    def __iter__(self) -> SharedIterator:
        source = self.source
        if self.seeds and tf.executing_eagerly():
            variant = dataset_ops.reshuffled(tf.data.experimental.to_variant(source), self.seeds, in_order=True)
            source = tf.data.experimental.from_variant(variant, source.element_spec)
        return SharedIterator(self.division, iter(source))


class SharedIterator(_Shared, tf.distribute.DistributedIterator, composite.CompositeTensor):  # type: ignore[misc]
    """An iterator that gives each replica its rows of the next batch."""

    def __iter__(self) -> SharedIterator:
        return self

    def __next__(self) -> Batch:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next(self, name: str | None = None) -> Batch:
        return self.fetch().divided if tf.executing_eagerly() else _checked(self._next())

    def fetch(self) -> Fetched:
        own = vars(self.division)  # So that the traces go when the division does.
        fetched: Fetched = own.setdefault("traced", tf.function(SharedIterator._next, autograph=False))(self)
        if not fetched.is_even.numpy():
            raise ConfigError(_UNEVEN)
        if sent := fetched.sent_bytes.numpy():
            throughput.METER.on_rows_sent(int(sent))
        return fetched

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def get_next_as_optional(self) -> tf.experimental.Optional:
        (element, headers), optional = self._read(), tf.experimental.Optional
        return tf.cond(
            headers.has_more,
            lambda: optional.from_value(_checked(self._divide(element, headers))),
            lambda: optional.empty(self.element_spec),
        )

    def _next(self) -> Fetched:
        element, headers = self._read()

        def run_out() -> tf.Tensor:
            return iter(tf.data.Dataset.from_tensors(True).take(0)).get_next()

        with self.division.workers.on_host():
            has_more = tf.cond(headers.has_more, lambda: headers.has_more, run_out)
        with tf.control_dependencies([has_more]):
            return self._divide(element, headers)

    def _read(self) -> tuple[tf.experimental.Optional, _Headers]:
        def header() -> tf.Tensor:
            share = self.division.share(element.get_value())
            flags = tf.cast([share.has_more, share.is_even], tf.int32)
            return tf.concat([share.digest, flags, [rows.count(share.own)]], 0)

        with self.division.workers.on_host():
            element = self.source.get_next_as_optional()
            own = tf.cond(element.has_value(), header, lambda: tf.constant([0, 0, 0, 1, 0]))
            each = self.division.workers.gather_numbers(own)
            are_alike, (has_more, is_even, counts) = (
                tf.reduce_all(each[:, :2] == each[0, :2]),
                tf.unstack(each[:, 2:], axis=1),
            )
            has_more = tf.where(are_alike, tf.reduce_max(has_more), has_more[0]) > 0
            return element, _Headers(are_alike, has_more, tf.reduce_sum(counts), tf.reduce_min(is_even) > 0)

    def _divide(self, element: tf.experimental.Optional, headers: _Headers) -> Fetched:
        division, peers = self.division, self.division.workers
        any_size = rows.resized(division.spec, None)

        def share() -> Share:
            return division.share(element.get_value())

        def from_chief() -> tuple[Batch, tf.Tensor, tf.Tensor]:
            data = peers.broadcast_tensor(tf.constant("") if peers.rank else rows.pack(division.whole(share().source)))
            batch = rows.unpack(data, any_size)
            return division.part(batch, peers.rank), rows.count(batch), tf.strings.length(data)

        with peers.on_host():
            own, all_rows, sent = tf.cond(
                headers.are_alike, lambda: (share().own, headers.all_rows, tf.constant(0)), from_chief
            )
            ranges = (rows.bounds(rows.count(own), device, peers.devices) for device in range(peers.devices))
            parts = [rows.cut(own, self._replica_spec, *each) for each in ranges]
            source = None if peers.rank else share().source
        return Fetched(rows.on_replicas(parts), all_rows, source, headers.is_even, sent)


def _checked(fetched: Fetched) -> Batch:
    tf.debugging.Assert(fetched.is_even, [_UNEVEN])
    return fetched.divided
