"""`gs://`, through Google's own client, with application default credentials."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import requests
import urllib3
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.cloud import storage

from tfx_flock.storage.stores import bucket
from tfx_flock.storage.stores.base import CHUNK_BYTES, StorageError, Unavailable
from tfx_flock.storage.stores.bucket import Verb

_ONE_TRY = {"retry": None, "timeout": (bucket.CONNECT_SECONDS, bucket.REPLY_SECONDS)}
_NETWORK_ERRORS = (
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    auth_exceptions.TransportError,
    ConnectionError,
)


class CloudStorage(bucket.Bucket):
    """The store for `gs://`."""

    RIGHTS: ClassVar[Mapping[Verb, str]] = {
        "read": "storage.objects.get",
        "write": "storage.objects.create and storage.objects.delete",
        "list": "storage.objects.list",
        "delete": "storage.objects.delete",
    }

    def write(self, uri: str, data: bytes, durable: bool, private: bool) -> None:
        with self.explained("write", uri):
            self._blob(uri, CHUNK_BYTES).upload_from_string(data, _type_of(uri), checksum="crc32c", **_ONE_TRY)

    def upload(self, uri: str, source: Path, durable: bool, may_move: bool) -> None:
        with self.explained("write", uri):
            self._blob(uri, CHUNK_BYTES).upload_from_filename(str(source), _type_of(uri), checksum="crc32c", **_ONE_TRY)

    def download(self, uri: str, target: Path) -> None:
        with self.explained("read", uri), target.open("wb") as file:
            self._blob(uri).download_to_file(file, raw_download=True, checksum="crc32c", **_ONE_TRY)

    def read(self, uri: str) -> bytes:
        with self.explained("read", uri):
            return bytes(self._blob(uri).download_as_bytes(raw_download=True, checksum="crc32c", **_ONE_TRY))

    def read_range(self, uri: str, start: int, stop: int) -> bytes:
        with self.explained("read", uri):
            wanted = {"start": start, "end": stop - 1, "raw_download": True, "checksum": None}
            data = bytes(self._blob(uri).download_as_bytes(**wanted, **_ONE_TRY))
        bucket.check_length(uri, len(data), stop - start)
        return data

    def size(self, uri: str) -> int:
        with self.explained("read", uri):
            (blob := self._blob(uri)).reload(**_ONE_TRY)
            return int(blob.size or 0)

    def delete(self, uri: str) -> None:
        with self.explained("delete", uri):
            self._blob(uri).delete(**_ONE_TRY)

    def objects(self, uri: str, prefix: str, is_deep: bool) -> Iterator[tuple[str, int]]:
        wanted = {"prefix": prefix, "delimiter": None if is_deep else "/"}
        fields = "items(name,size),prefixes,nextPageToken"
        for page in self._client.list_blobs(bucket.split(uri)[0], fields=fields, **wanted, **_ONE_TRY).pages:
            yield from ((blob.name, blob.size or 0) for blob in page)
            yield from ((folder, 0) for folder in page.prefixes)

    @contextlib.contextmanager
    def explained(self, verb: Verb, uri: str) -> Iterator[None]:
        try:
            yield
        except exceptions.NotFound as error:
            if verb == "write" and "upload_id" in getattr(error.response, "url", ""):
                raise Unavailable(f"Could not write {uri}: the upload's session has ended.") from None
            if verb in ("list", "write") or "bucket does not exist" in _detail(error):
                raise self.no_bucket(verb, uri, self._endpoint) from None
            raise FileNotFoundError(uri) from None
        except exceptions.GoogleAPICallError as error:
            # A wrong checksum is the network's doing.
            is_garbled = error.code == 400 and "CRC32C" in _detail(error)
            raise self.refusal(verb, uri, 503 if is_garbled else int(error.code or 0), _detail(error)) from None
        except _NETWORK_ERRORS as error:
            raise Unavailable(f"Could not {verb} {uri}: {type(error).__name__} from {self._endpoint}.") from None
        except auth_exceptions.GoogleAuthError as error:
            # The metadata server's outages come as a RefreshError.
            may_pass = error.retryable or isinstance(error.__cause__, auth_exceptions.TransportError)
            raise self.refusal(verb, uri, 503 if may_pass else 401, str(error)) from None
        except Exception as error:
            # The first one's module differs between the client's versions. The second is how it meets an empty reply.
            if type(error).__name__ == "DataCorruption" or (verb == "list" and isinstance(error, AttributeError)):
                raise Unavailable(f"Could not {verb} {uri}: the data was damaged on its way.") from None
            if isinstance(error, ValueError):
                raise StorageError(f"Could not {verb} {uri}: {error}") from error
            raise

    @property
    def _endpoint(self) -> str:
        return str(self._client.api_endpoint) if "_client" in vars(self) else "the source of credentials"

    @functools.cached_property
    def _client(self) -> storage.Client:
        # From 3.18 it would read the bucket's metadata in a thread. We fork, and an account may lack that right.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        return storage.Client(project=None)

    def _blob(self, uri: str, chunk_size: int | None = None) -> storage.Blob:
        name, key = bucket.split(uri)
        return self._client.bucket(name).blob(key, chunk_size)


def _type_of(uri: str) -> str:
    """So that a browser shows the report."""
    return "text/html" if uri.endswith(".html") else "application/octet-stream"


def _detail(error: exceptions.GoogleAPICallError) -> str:
    """Without the request's URL, which lets whoever has it write to an upload."""
    text = getattr(error.response, "text", "") or ""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        text = error.response.json()["error"]["message"]
    return f"{int(error.code or 0)} {text}"
