"""What Vertex AI accepts in a CustomJob and in a list filter, as its documentation states it."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from google.cloud.aiplatform_v1 import CustomJob
from google.protobuf import timestamp_pb2

_TERM = re.compile(r'(NOT\s+)?([\w.-]+)\s*(!=|>=|<=|[=:<>])\s*(?:"((?:[^"\\]|\\.)*)"|([^\s"]+))(?:\s+(AND|OR)\s+|\s*$)')
_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def violations(job: CustomJob, region: str) -> Iterator[str]:
    spec = job.job_spec
    if not 0 < len(job.display_name) <= 128:
        yield "display_name is required, and takes up to 128 characters."
    for key, value in job.labels.items():
        if not key or any(len(text) > 64 or re.search(r"[^\w-]|[A-Z]", text) for text in (key, value)):
            yield f"The label {key!r}: {value!r} is invalid."
    pools = list(spec.worker_pool_specs)
    if not 1 <= len(pools) <= 4 or pools[0].replica_count != 1:
        yield "worker_pool_specs takes one to four pools, and the first has exactly one replica."
    pools = [pool for pool in pools if pool]
    for pool in pools:
        machine = pool.machine_spec
        if not (machine.machine_type and pool.container_spec.image_uri and pool.replica_count > 0):
            yield "A pool that is not empty needs a machine_type, an image_uri and a replica_count."
        if bool(machine.accelerator_type) != bool(machine.accelerator_count):
            yield "accelerator_type and accelerator_count go together."
        if len(pool.container_spec.env) > 100:
            yield "A container takes up to 100 environment variables."
    if spec.scheduling.strategy.name == "FLEX_START" and not all(
        pool.machine_spec.accelerator_count and pool.machine_spec == pools[0].machine_spec for pool in pools
    ):
        yield "FLEX_START needs the same machine, with GPUs, in every pool."
    if spec.scheduling.strategy.name == "FLEX_START":
        if pools and not re.search(r"_(L4|A100|H100|H200|B200)(_|$)", pools[0].machine_spec.accelerator_type.name):
            yield "FLEX_START takes L4, A100, H100, H200 and B200 GPUs."
        if spec.scheduling.timeout and spec.scheduling.timeout.total_seconds() > 7 * 24 * 3600:
            yield "FLEX_START takes a timeout of 7 days at most."
    if spec.tensorboard and not (
        spec.service_account and spec.base_output_directory and f"/locations/{region}/" in spec.tensorboard
    ):
        yield "tensorboard needs an instance in the same region, service_account and base_output_directory."


def compile_filter(text: str) -> Callable[[CustomJob], bool]:
    """OR binds more tightly than AND. Raises ValueError for a filter that the emulator cannot read."""
    clauses: list[list[Callable[[CustomJob], bool]]] = [[]]
    text, position = text.strip(), 0
    while position < len(text):
        match = _TERM.match(text, position)
        # Nothing shows that the service reads a bare value that starts with a digit as text.
        if not match or (match[5] or "")[:1].isdigit():
            raise ValueError(f"Invalid filter at {text[position:]!r}.")
        value = match[5] or re.sub(r"\\(.)", r"\1", match[4])
        clauses[-1].append(_term(bool(match[1]), match[2], match[3], value))
        if match[6] == "AND":
            clauses.append([])
        position = match.end()
    return lambda job: all(any(term(job) for term in clause) for clause in clauses if clause)


def _term(negated: bool, name: str, sign: str, wanted: Any) -> Callable[[CustomJob], bool]:
    readers: dict[str, Callable[[CustomJob], Any]] = {
        "display_name": lambda job: job.display_name,
        "state": lambda job: job.state.name,
        "create_time": lambda job: type(job).pb(job).create_time.ToNanoseconds(),
    }
    if name.startswith("labels."):
        readers[name] = lambda job: job.labels.get(name.removeprefix("labels."))
    if name not in readers:
        raise ValueError(f"Invalid filter field {name!r}.")
    if name == "create_time":
        moment = timestamp_pb2.Timestamp()
        moment.FromJsonString(wanted)
        wanted = moment.ToNanoseconds()

    def holds(job: CustomJob) -> bool:
        found = readers[name](job)
        if found is None:
            return sign == "!="
        if sign == ":":
            return bool(re.fullmatch(".*".join(map(re.escape, str(wanted).split("*"))), str(found)))
        return bool(_COMPARISONS[sign](found, wanted))

    return lambda job: holds(job) != negated
