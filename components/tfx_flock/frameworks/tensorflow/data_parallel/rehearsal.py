"""Traces and runs a step for a check: with no random numbers, and so that it leaves no trace."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tfx_flock.compat.names import DataParallel
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.tensorflow import graphs

_ONLY_READS = re.compile(r"ReadVariableOp|ResourceGather.*|VariableShape")


@contextlib.contextmanager
def tracing(for_zeros: float = 0) -> Iterator[None]:
    """Inside the function that is being traced. A weight of 0 is read as `for_zeros`, as a mean of zeros is a sum."""
    callback = functools.partial(_make_deterministic, tf.compat.v1.get_default_graph(), for_zeros)
    DataParallel.add_op_callback.get()(callback)
    try:
        with tf.variable_creator_scope(_refuse_variable):
            yield
    finally:
        DataParallel.remove_op_callback.get()(callback)


def changed_by(graph: tf.Graph, candidates: Iterable[tf.Variable]) -> list[tf.Variable]:
    """Each device's copy of those variables that the graph may set."""
    written = {
        id(outer)
        for outer, inner in graph.captures
        if outer.dtype == tf.resource and not all(_ONLY_READS.fullmatch(op.type) for op in inner.consumers())
    }
    copies = {id(copy.handle): copy for each in candidates for copy in Variable.of(each).copies}
    return [copy for key, copy in copies.items() if key in written]


@contextlib.contextmanager
def set_back(variables: Iterable[tf.Variable]) -> Iterator[None]:
    values = [(variable, variable.read_value()) for variable in variables]
    try:
        yield
    finally:
        for variable, value in values:
            variable.assign(value, read_value=False)


def reaches_peers(graph: tf.Graph) -> bool:
    return any(operation.type.startswith("Collective") for operation in graph.get_operations())


def has_half_precision(graph: tf.Graph) -> bool:
    return any(output.dtype in (tf.float16, tf.bfloat16) for op in graph.get_operations() for output in op.outputs)


def has_lasting_effects(graph: tf.Graph) -> bool:
    """Whether it changes anything but variables, which could not be set back."""
    return any(re.match(r".*PyFunc|LookupTable(Insert|Remove)|Queue|Write", node.op) for node in graphs.nodes_of(graph))


def _refuse_variable(_create: object, **options: object) -> None:
    """The other workers would have to make it too."""
    raise ValueError(f"It makes the variable {options.get('name')!r} anew.")


def _make_deterministic(
    root: tf.Graph,
    for_zeros: float,
    kind: str,
    inputs: list[tf.Tensor],
    _attrs: object,
    outputs: list[tf.Tensor],
    graph: tf.Graph = None,
    **_: object,
) -> list[tf.Tensor] | None:
    """Gives every row the same random numbers."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    if graph is not root or len(outputs) != 1:  # A nested function's trace outlives this one.
        return None
    (output,) = outputs
    if kind in ("RandomShuffle", "StatelessShuffle"):
        return [inputs[0]]
    if for_zeros and kind == "ReadVariableOp" and output.dtype.is_floating:
        return [tf.where(tf.equal(output, 0), tf.cast(for_zeros, output.dtype), output)]
    if re.fullmatch(r"(Stateless)?RandomUniformInt(V2)?", kind):
        return [tf.zeros_like(output) + inputs[-2]]
    if re.search(r"Random(Uniform|Normal|StandardNormal|Gamma|Poisson|Binomial)|TruncatedNormal|Multinomial", kind):
        return [tf.zeros_like(output) + tf.cast(0.9, output.dtype)]
    return None
