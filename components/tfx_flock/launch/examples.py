"""The examples that a step will read: whether they can be read, and whether they are the same as before."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tfx_flock.errors import DataError, FlockError
from tfx_flock.frameworks.tensorflow import runtime
from tfx_flock.inputs import checks, tfrecords
from tfx_flock.launch.step import Step
from tfx_flock.storage.location import BRIEF_SECONDS, Location

CHECK_DATA = "flock_check_data"
MAX_HASHED_BYTES = 16 * 2**20
_MAX_HASHED_FILES = 256
_MAX_READ_BYTES = 64 * 2**20
_READERS = 16
_MAX_PROBLEMS = 10


def check(step: Step) -> None:
    """Raises DataError, naming each bad file with what it really is and the fix."""
    if step.properties.get(CHECK_DATA) == "false":
        return
    problems = []
    for folder in {folder: None for side in ("train", "eval") for folder in _folders(step, side, records_only=True)}:
        files = [folder / name for name in folder.names()]
        if not files:
            step.say(f"WARNING: {folder} holds no files.")
        checked = checks.check(files)
        problems += checked.problems
        for warning in checked.misnamed[:1]:
            step.say(f"WARNING: {warning} Ignore this if your own reader is told the compression.")
    if problems:
        more = [f"... and {len(problems) - _MAX_PROBLEMS} more."] if len(problems) > _MAX_PROBLEMS else []
        advice = "If your own code reads these files as they are, pass check_data=False."
        raise DataError("\n".join(["The examples cannot be read:", *problems[:_MAX_PROBLEMS], *more, advice]))


def fingerprint(step: Step, data_version: str | None) -> dict[str, str]:
    """What scores depend on besides the code. It ignores where the examples are, since each run moves them."""
    described = {f"{side}_args": json.dumps(_args(step, side), sort_keys=True) for side in ("train", "eval")}
    if data_version:
        return {**described, "data_version": data_version}
    for side in ("train", "eval"):
        files = [folder / name for folder in _folders(step, side) for name in folder.names()]
        described[f"{side} examples"] = _digest(files)
    for key, digest in (("schema", _digest_of_text), ("transform_graph", _digest_of_transform)):
        for artifact in step.inputs.get(key, ()):
            described[key] = digest(Location.of(artifact.uri))
    for model in step.inputs.get("base_model", ()):
        described["base_model"] = model.uri
    return described


def spans(step: Step) -> list[int]:
    """ExampleGen notes a span as a custom property, and an Importer as a property."""
    stored = [artifact.mlmd_artifact for artifact in step.inputs.get("examples", ())]
    noted = [kept["span"] for each in stored for kept in (each.properties, each.custom_properties) if "span" in kept]
    return sorted({span.int_value for span in noted if span.HasField("int_value")})


def digest_of_files(step: Step) -> str:
    """Of the names and sizes of all the inputs' files, and of their bytes as far as they can be read quickly."""
    digest, files = hashlib.sha256(), []
    for artifact in (each for key in sorted(step.inputs) for each in step.inputs[key] if each.uri):
        with contextlib.suppress(OSError, FlockError):  # The job may be able to read what this machine cannot.
            folder = Location.of(artifact.uri, BRIEF_SECONDS)
            entries = [(entry.name, entry.size) for entry in folder.walk() if not entry.is_folder]
            digest.update(json.dumps(entries).encode())
            files += [folder / name for name, _ in entries]
    sample = checks.spread(files, _MAX_HASHED_FILES)
    share = _MAX_READ_BYTES // max(len(sample), 1)

    def read(file: Location) -> bytes:
        # A compressed file ends in a checksum of all that it holds.
        with contextlib.suppress(OSError), file.open() as stream:
            head = stream.read(share)
            tail = b"%d %b" % (file.size(), file.tail(checks.SAMPLED_BYTES)) if len(head) == share else b""
            return hashlib.sha256(head + tail).digest()
        return b"unreadable"

    for file in files if len(files) > len(sample) else ():
        with contextlib.suppress(OSError):
            digest.update(b"%d" % os.stat(file.uri).st_mtime_ns if file.is_local else b"")
    with ThreadPoolExecutor(_READERS) as readers:
        digest.update(b"".join(readers.map(read, sample)))
    return digest.hexdigest()


def _args(step: Step, side: str) -> dict[str, list[str]]:
    args: dict[str, list[str]] = json.loads(step.text(f"{side}_args") or "{}")
    return args


def _folders(step: Step, side: str, records_only: bool = False) -> Iterator[Location]:
    from tfx.types import artifact_utils

    for artifact in step.inputs.get("examples", ()):
        if records_only and artifact.get_string_custom_property("file_format") not in ("", "tfrecords_gzip"):
            continue
        for split in _args(step, side).get("splits") or [side]:
            if split not in artifact_utils.decode_split_names(artifact.split_names):
                raise DataError(
                    f"{artifact.uri} has the splits {artifact.split_names}, and no {split!r}. Set {side}_args."
                )
            yield Location.of(artifact_utils.get_split_uri([artifact], split))


def _digest(files: list[Location]) -> str:
    sample = [file for file in checks.spread(files, _MAX_HASHED_FILES) if not file.is_directory()]
    sizes = [file.size() for file in sample]
    if len(files) <= _MAX_HASHED_FILES and sum(sizes) <= MAX_HASHED_BYTES:
        with contextlib.suppress(tfrecords.Unreadable):
            return _digest_of_records(sample)
    digest = hashlib.sha256(str(sizes).encode())
    for file in checks.spread(sample):
        digest.update(_head(file))
    return f"{len(files)} files, sample {digest.hexdigest()[:16]}"


def _digest_of_text(folder: Location) -> str:
    """Of the lines in any order, since features and vocabularies of equal rank come in any."""
    lines = sorted(line for file in checks.spread(list(folder.files())) for line in _head(file).splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]


def _digest_of_transform(folder: Location) -> str:
    try:
        graph = runtime.digest_of_graph((folder / "transform_fn/saved_model.pb").read())
    except FileNotFoundError:
        return "absent"
    return f"graph {graph}, assets {_digest_of_text(folder / 'transform_fn/assets')}"


def _head(file: Location) -> bytes:
    with file.open() as stream:
        return stream.read(checks.SAMPLED_BYTES)


def _digest_of_records(files: list[Location]) -> str:
    """A sum, because ExampleGen shuffles the same records differently each time."""
    count = total = 0
    for file in files:
        for record in tfrecords.read(file, tfrecords.compression_of(file), limit=8 * MAX_HASHED_BYTES):
            count += 1
            total += int.from_bytes(hashlib.blake2b(runtime.in_one_order(record), digest_size=8).digest(), "big")
    return f"{count} records, sum {total % 2**64:016x}"
