"""A digest of what a traced function computes: its ops, their wiring, its constants and its lookup tables.

Names are left out, since Keras and TensorFlow number them across the whole process.
"""

from __future__ import annotations

import contextlib
import graphlib
import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from tfx_flock.frameworks.torch import tensors as torch_tensors
from tfx_flock.recovery import fingerprint

STAND_IN = "tfx_flock_stand_in"
"""The ops under the name scope `OP/tfx_flock_stand_in` count as the op `OP`, whose output they replace."""

_NAMING_ATTRIBUTES = re.compile(r"_.*|.*_name|.*_key|container|token|metadata|config_proto|message")
_REPORTS = re.compile(r"Assert|Print.*|StringFormat|.*Summary.*")
_STAGED = re.compile(rb"^/.*/tfx-flock-staged-[0-9a-f]+/")
_TEMPORARY = re.compile(rb"^/.*/tfx-flock-\w{8}(/[^/]+-\w{8}\b)*|/tmp\w{8}\b")
_TABLE_TYPES = (tf.string, tf.int64, tf.int32, tf.float32, tf.float64, tf.bool)

_Node: TypeAlias = tf.compat.v1.NodeDef
_TensorProto: TypeAlias = tensor_pb2.TensorProto


class GraphDigest:
    """The digest of one graph. Arrays of floats are in `sketches` instead, as they may be rounded differently."""

    def __init__(self, graph: tf.Graph) -> None:
        self.sketches: list[fingerprint.Sketch] = []
        definition = graph.as_graph_def()
        self._library = {function.signature.name: function for function in definition.library.function}
        self._functions: dict[str, str] = {}
        placeholders = [node.name for node in definition.node if node.op == "Placeholder"]
        nodes = [node for node in definition.node if node.op != "Placeholder"]
        results = [tensor.name for tensor in graph.outputs]
        captures = [self._of_tensor(tensor) for tensor in graph.external_captures]
        self.text = fingerprint.digest([self._of_nodes(nodes, placeholders, results), captures])
        self.sketches.sort()

    def _of_nodes(self, nodes: Iterable[_Node], arguments: Sequence[str], results: Iterable[str]) -> str:
        by_name = {node.name: node for node in nodes if STAND_IN not in node.name}
        digests = {name: f"argument {number}" for number, name in enumerate(arguments)}

        def of_input(reference: str) -> str:
            name, output = _source(reference)
            return f"{digests.get(name)} {output}"

        sources = {name: [_source(each)[0] for each in _inputs(node)] for name, node in by_name.items()}
        for name in graphlib.TopologicalSorter(sources).static_order():
            if node := by_name.get(name):
                parts = [node.op, *self._attributes(node), *map(of_input, _inputs(node))]
                digests[name] = hashlib.sha256("\0".join(parts).encode()).hexdigest()
        # A constant counts through the ops that use it.
        counted = sorted(digests[name] for name, node in by_name.items() if node.op != "Const")
        return fingerprint.digest([counted, list(map(of_input, results))])

    def _attributes(self, node: _Node) -> Iterator[str]:
        for name, value in sorted(node.attr.items()):
            if _NAMING_ATTRIBUTES.fullmatch(name):
                continue
            if value.HasField("tensor"):
                yield "" if node.op != "Const" else self._of_constant(value.tensor)
            elif value.HasField("func") or value.list.func:
                yield from (self._of_function(each.name) for each in value.list.func or [value.func])
            else:
                yield value.SerializeToString(deterministic=True).hex()

    def _of_function(self, name: str) -> str:
        if name not in self._functions:
            self._functions[name] = ""  # It may call itself.
            if function := self._library.get(name):
                arguments = [each.name for each in function.signature.input_arg]
                results = [function.ret[each.name] for each in function.signature.output_arg]
                self._functions[name] = self._of_nodes(function.node_def, arguments, results)
        return self._functions[name]

    def _of_constant(self, stored: _TensorProto) -> str:
        count = tf.TensorShape(stored.tensor_shape).num_elements()
        if count and (count == 1 or stored.tensor_content or stored.string_val):
            return self._of_array(tf.make_ndarray(stored))
        # One number may stand for all those of a large table.
        return hashlib.sha256(stored.SerializeToString(deterministic=True)).hexdigest()

    def _of_tensor(self, tensor: tf.Tensor) -> str:
        if has_values(tensor):
            return self._of_array(to_array(tensor))
        is_table = tensor.dtype == tf.resource and "LookupInterface" in repr(tensor)
        return digest_of_table(tensor) if is_table else ""

    def _of_array(self, array: np.ndarray) -> str:
        if array.dtype.kind == "f" and array.ndim:
            self.sketches.append(fingerprint.sketch(array))
            return str(array.shape)
        if array.dtype.kind in "OS":
            return hashlib.sha256(b"\0".join(map(lasting_text, array.flat))).hexdigest()
        return hashlib.sha256(array.tobytes()).hexdigest()


def nodes_of(graph: tf.Graph) -> Iterator[_Node]:
    """With those of the functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    yield from (node for function in definition.library.function for node in function.node_def)


def runs_python(graph: tf.Graph) -> bool:
    return any("PyFunc" in node.op for node in nodes_of(graph))


def has_values(tensor: object) -> bool:
    is_eager = isinstance(tensor, tf.Tensor) and not tf.is_symbolic_tensor(tensor)
    return is_eager and getattr(tensor, "dtype", None) not in (tf.variant, tf.resource)


def to_array(value: object) -> np.ndarray:
    """With no copy where possible. NumPy cannot take a scalar tensor of bfloat16 as it is."""
    if torch_tensors.is_array(value):
        return torch_tensors.to_numpy(value)
    return np.asarray(value.numpy() if isinstance(value, tf.Tensor) and not value.shape.rank else value)


def digest_of_table(handle: tf.Tensor) -> str:
    """A handle does not tell the types of its keys and values, so each pair is tried."""
    for keys, values in itertools.product(_TABLE_TYPES[:3], _TABLE_TYPES):
        with contextlib.suppress(tf.errors.OpError):
            # A lookup raises an error for the wrong types, where an export would end the process.
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros(0, keys), default_value=tf.zeros([], values)
            )
            columns = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            return fingerprint.digest_of_rows([column.numpy() for column in columns])
    return ""


def without_temporary_names(value: object) -> bytes:
    """A temporary folder has another name in each process, and that of staged inputs in each job."""
    text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return _TEMPORARY.sub(b"", _STAGED.sub(b"", text))


def lasting_text(value: object) -> bytes:
    """Of a temporary file, only the name counts, as its folder may have a prefix of the user's."""
    text = without_temporary_names(value)
    return os.path.basename(text) if is_temporary(value) else text


def is_temporary(path: object) -> bool:
    text = path if isinstance(path, bytes) else str(path).encode(errors="replace")
    return text.startswith(tempfile.gettempdirb()) and not _STAGED.match(text)


def _inputs(node: _Node) -> list[str]:
    """Those that decide its result. Messages hold names, and a collective's keys count all collectives so far."""
    if _REPORTS.fullmatch(node.op) or node.op == "NextIteration":
        return []
    inputs = [each for each in node.input if not each.startswith("^")]
    return inputs[:1] if node.op.startswith("Collective") else inputs


def _source(reference: str) -> tuple[str, str]:
    """The node that an input comes from, and which of its outputs it is."""
    name, _, output = reference.partition(":")
    return name.partition(f"/{STAND_IN}")[0], "" if output in ("0", "output:0") or STAND_IN in name else output
