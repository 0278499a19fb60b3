"""What a job asks of TensorFlow outside of training. Each function imports it when called."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from tfx_flock.cluster import Cluster
from tfx_flock.compat.names import Runtime, State


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def is_built_for_gpus() -> bool:
    import tensorflow as tf

    return bool(tf.test.is_built_with_cuda())


def has_started() -> bool:
    """Whether it has run an op."""
    return bool(State.context.exists() and Runtime.has_started.of(State.context.get()(), False))


def holds_gpu_memory() -> bool:
    """It does not start TensorFlow."""
    import tensorflow as tf

    if not has_started():
        return False
    return any(
        not (tf.config.get_logical_device_configuration(gpu) or tf.config.experimental.get_memory_growth(gpu))
        for gpu in tf.config.get_visible_devices("GPU")
    )


def can_read(scheme: str) -> bool:
    """Its add-on for S3 does not count: that hangs after a fork, and garbles some reads."""
    import tensorflow as tf

    return scheme in ("", "gs") or (scheme != "s3" and scheme in tf.io.gfile.get_registered_schemes())


def serve(cluster: Cluster) -> None:
    """Runs a parameter server, or a worker that a chief gives functions to, for ever."""
    import tensorflow as tf

    spec = tf.train.ClusterSpec({role: list(hosts) for role, hosts in cluster.addresses.items()})
    tf.distribute.Server(spec, cluster.role, cluster.index, protocol=cluster.rpc_layer or "grpc").join()


def sum_of_replica_numbers(uses_nccl: bool) -> tuple[float, float]:
    """What an all-reduce across the cluster makes of them, and what it should."""
    import tensorflow as tf

    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if uses_nccl else kinds.RING)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)

    def add() -> tf.Tensor:
        replica = tf.distribute.get_replica_context()
        return replica.all_reduce("SUM", tf.cast(replica.replica_id_in_sync_group, tf.float32) + 1)

    total = strategy.experimental_local_results(tf.function(lambda: strategy.run(add))())[0]
    return float(total), float(sum(range(strategy.num_replicas_in_sync + 1)))


def scalar_writer(folder: Path) -> Callable[[int, Mapping[str, float]], None]:
    """A function that writes one step's values as TensorBoard logs."""
    import tensorflow as tf

    writer = tf.summary.create_file_writer(str(folder))

    def write(step: int, values: Mapping[str, float]) -> None:
        with writer.as_default(step):
            for name, value in values.items():
                tf.summary.scalar(name, value)
        writer.flush()

    return write


def digest_of_graph(saved_model: bytes) -> str:
    """Of its ops and numbers. Its names and paths differ from run to run."""
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2

    graph = saved_model_pb2.SavedModel.FromString(saved_model).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    numbers = [tensor.SerializeToString() for tensor in constants if tensor.dtype != tf.string.as_datatype_enum]
    return hashlib.sha256(b"".join(sorted([*numbers, *(node.op.encode() for node in nodes)]))).hexdigest()[:16]


def in_one_order(record: bytes) -> bytes:
    """An Example's features are a map, which each process writes in an order of its own. Any other record stays."""
    import tensorflow as tf

    with contextlib.suppress(Exception):
        record = tf.train.Example.FromString(record).SerializeToString(deterministic=True)
    return record
