"""Checks examples before a job is paid for, so that a bad file is named instead of failing inside `fit`."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tfx_flock.inputs import tfrecords
from tfx_flock.inputs.tfrecords import GZIP, UNCOMPRESSED, ZLIB, Finding
from tfx_flock.storage.location import Location

_T = TypeVar("_T")

SAMPLED_FILES = 32
SAMPLED_BYTES = 2**20
_SUFFIXES = {GZIP: (".gz",), ZLIB: (".zlib", ".zz", ".deflate")}


@dataclass(frozen=True)
class Checked:
    """The result of checking a set of files."""

    findings: dict[Location, Finding]
    problems: list[str]
    misnamed: list[str]
    """Intact GZIP without `.gz`. TFX's own reader fails on it, and a reader that names the compression does not."""


def spread(items: Sequence[_T], count: int = SAMPLED_FILES) -> list[_T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def check(files: Sequence[Location], *, full: bool = False) -> Checked:
    """Checks files that are read as one dataset. Unless `full`, the cost is the same however large it is."""
    chosen = [file for file in (files if full else spread(files)) if not file.is_directory()]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda file: tfrecords.inspect(file, None if full else SAMPLED_BYTES), chosen)
        findings = dict(zip(chosen, found, strict=True))
    problems = [f"{file} {problem}" for file, finding in findings.items() if (problem := _problem(file, finding))]
    misnamed = [
        f"{file} is GZIP, but its name makes TFX read it as uncompressed. Add .gz to its name."
        for file, finding in findings.items()
        if finding.compression == GZIP
        and not (finding.is_empty or file.name.endswith(".gz") or _problem(file, finding))
    ]
    examples = {finding.compression: file for file, finding in findings.items() if not finding.is_empty}
    if not problems and len(examples) > 1:
        mixed = " and ".join(f"{file} is {compression}" for compression, file in examples.items())
        problems.append(f"{mixed}. One reader takes one compression, so write all the shards the same way.")
    if chosen and not examples and (full or len(files) <= SAMPLED_FILES):
        others = ", and so is every file beside it" if len(chosen) > 1 else ""
        problems.append(f"{chosen[0]} is empty{others}. Check the query, pattern or split ratio that made it.")
    return Checked(findings, problems, misnamed)


def _problem(file: Location, finding: Finding) -> str | None:
    if finding.is_empty or (finding.content == "Parquet" and finding.compression == UNCOMPRESSED):
        return None
    if finding.content:
        inside = f" inside {finding.compression}" if finding.compression != UNCOMPRESSED else ""
        fix = (
            "Unpack it, and give the files inside."
            if finding.content.endswith(("archive", "file"))
            else "Replace or remove it."
        )
        if finding.content.endswith(("page", "document", "pointer")):
            fix = "A download probably failed; fetch the real file."
        return f"is not a TFRecord file: it is {finding.content}{inside}. {fix}"
    if finding.damage:
        return f"({finding.compression}) is {finding.damage}. Write or copy it again."
    named = next((kind for kind, suffixes in _SUFFIXES.items() if file.name.endswith(suffixes)), UNCOMPRESSED)
    if finding.compression in (named, GZIP):
        return None
    fix = "Compress it with gzip, or drop the suffix from its name."
    if finding.compression == ZLIB:
        fix = "Write it again as GZIP, or name it .zlib and read it with compression_type='ZLIB'."
    return f"is {finding.compression}, but its name makes TFX read it as {named}. {fix}"
