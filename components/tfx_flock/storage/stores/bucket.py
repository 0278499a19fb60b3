"""What Cloud Storage and S3 have in common: flat keys, with folders only as a way of listing them."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from tfx_flock.storage.stores.base import Entry, StorageError, Unavailable

Verb = Literal["read", "write", "list", "delete"]
CONNECT_SECONDS, REPLY_SECONDS = 10, 30
_MAY_PASS = (408, 409, 410, 429, 499)
_HADOOP_MARKER = "_$folder$"


def split(uri: str) -> tuple[str, str]:
    """The bucket and the key. Not as a URL: `?`, `#` and `%` are ordinary characters in a key."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


class Bucket(abc.ABC):
    """The base of the stores that are buckets."""

    RIGHTS: ClassVar[Mapping[Verb, str]]

    @abc.abstractmethod
    def objects(self, uri: str, prefix: str, is_deep: bool) -> Iterator[tuple[str, int]]:
        """Keys and sizes, page by page. Unless `is_deep`, those below a folder come as that folder's `KEY/`."""

    @abc.abstractmethod
    def explained(self, verb: Verb, uri: str) -> contextlib.AbstractContextManager[None]:
        """Turns the client's errors into ours."""

    def stream(self, uri: str) -> None:
        return None

    def names(self, uri: str) -> list[str]:
        return list({entry.name.removesuffix("/") for entry in self._list(uri, is_deep=False)} - {""})

    def is_directory(self, uri: str) -> bool:
        return next(self._list(uri, is_deep=False), None) is not None

    def walk(self, uri: str) -> list[Entry]:
        return [entry for entry in self._list(uri, is_deep=True) if entry.name]

    def refusal(self, verb: Verb, uri: str, status: int, detail: str) -> StorageError:
        problem = f"Could not {verb} {uri}: {detail.strip()[:500].rstrip('.')}."
        if status in (401, 403):
            return StorageError(f"{problem} The credentials in use need {self.RIGHTS[verb]} on {split(uri)[0]}.")
        return (Unavailable if status in _MAY_PASS or not 300 <= status < 500 else StorageError)(problem)

    def no_bucket(self, verb: Verb, uri: str, server: str) -> StorageError:
        return StorageError(
            f"Could not {verb} {uri}: the bucket {split(uri)[0]} does not exist at {server}. Check its name, "
            f"or create it and grant {self.RIGHTS[verb]}."
        )

    def _list(self, uri: str, is_deep: bool) -> Iterator[Entry]:
        prefix = f"{key}/" if (key := split(uri)[1]) else ""
        with self.explained("list", uri):
            for key, size in self.objects(uri, prefix, is_deep):
                name = key[len(prefix) :] if is_deep else key[len(prefix) :].removesuffix(_HADOOP_MARKER)
                yield Entry(name, key.endswith(("/", _HADOOP_MARKER)), size)


def check_length(uri: str, received: int, expected: int | None) -> None:
    """Some HTTP clients take a connection that breaks for the end of the reply."""
    if expected is not None and received != expected:
        raise Unavailable(f"Could not read {uri}: {received} of its {expected} bytes arrived.")
