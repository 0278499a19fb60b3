"""`s3://` and `minio://`, through boto3, with its usual credentials and endpoint."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import boto3
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import config, exceptions, parsers

from tfx_flock.storage.stores import bucket
from tfx_flock.storage.stores.base import CHUNK_BYTES, CONNECTIONS, NoCredentials, StorageError, Unavailable
from tfx_flock.storage.stores.bucket import Verb

_CONFIG = config.Config(
    connect_timeout=bucket.CONNECT_SECONDS,
    read_timeout=bucket.REPLY_SECONDS,
    retries={"total_max_attempts": 1},
    max_pool_connections=CONNECTIONS,
    # Older stores keep the newer checksums' framing as a part of the object.
    request_checksum_calculation="when_required",
)
_TRANSFER = TransferConfig(multipart_threshold=CHUNK_BYTES, multipart_chunksize=CHUNK_BYTES, use_threads=False)
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
    parsers.ResponseParserError,
    urllib3.exceptions.HTTPError,
    ConnectionError,
)
_MAY_PASS = ("RequestTimeout", "NoSuchUpload", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "Throttling")


class S3(bucket.Bucket):
    """The store for `s3://` and `minio://`."""

    RIGHTS: ClassVar[Mapping[Verb, str]] = {
        "read": "s3:GetObject and s3:ListBucket",  # Without the second, a missing object is a 403 too.
        "write": "s3:PutObject",
        "list": "s3:ListBucket",
        "delete": "s3:DeleteObject",
    }

    def write(self, uri: str, data: bytes, durable: bool, private: bool) -> None:
        with self.explained("write", uri):
            self._client.put_object(**_address(uri), Body=data)

    def upload(self, uri: str, source: Path, durable: bool, may_move: bool) -> None:
        with self.explained("write", uri), source.open("rb") as file:
            self._client.upload_fileobj(file, *bucket.split(uri), Config=_TRANSFER)

    def download(self, uri: str, target: Path) -> None:
        with self.explained("read", uri), target.open("wb") as file:
            shutil.copyfileobj(self._client.get_object(**_address(uri))["Body"], file, CHUNK_BYTES)

    def read(self, uri: str) -> bytes:
        with self.explained("read", uri):
            return bytes(self._client.get_object(**_address(uri))["Body"].read())

    def read_range(self, uri: str, start: int, stop: int) -> bytes:
        with self.explained("read", uri):
            data = bytes(self._client.get_object(**_address(uri), Range=f"bytes={start}-{stop - 1}")["Body"].read())
        bucket.check_length(uri, len(data), stop - start)
        return data

    def size(self, uri: str) -> int:
        try:
            with self.explained("read", uri):
                return int(self._client.head_object(**_address(uri))["ContentLength"])
        except FileNotFoundError:
            self.is_directory(uri)  # That reply has no body, and is the same for a missing bucket.
            raise

    def modified(self, uri: str) -> float:
        """In seconds since 1970."""
        with self.explained("read", uri):
            return float(self._client.head_object(**_address(uri))["LastModified"].timestamp())

    def delete(self, uri: str) -> None:
        with self.explained("delete", uri):
            self._client.delete_object(**_address(uri))

    def objects(self, uri: str, prefix: str, is_deep: bool) -> Iterator[tuple[str, int]]:
        wanted = {"Bucket": bucket.split(uri)[0], "Prefix": prefix, **({} if is_deep else {"Delimiter": "/"})}
        for page in self._client.get_paginator("list_objects_v2").paginate(**wanted):
            if "IsTruncated" not in page:  # The client reads an empty reply as an empty folder.
                raise Unavailable(f"Could not list {uri}: the reply is no listing.")
            yield from ((each["Key"], each["Size"]) for each in page.get("Contents", ()))
            yield from ((each["Prefix"], 0) for each in page.get("CommonPrefixes", ()))

    @contextlib.contextmanager
    def explained(self, verb: Verb, uri: str) -> Iterator[None]:
        try:
            if uri.startswith("minio://") and self._client.meta.endpoint_url.endswith(".amazonaws.com"):
                raise StorageError(f"Could not {verb} {uri}: no server is named. Set AWS_ENDPOINT_URL to its address.")
            yield
        except exceptions.ClientError as error:
            code, message = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "NoSuchBucket":
                raise self.no_bucket(verb, uri, self._client.meta.endpoint_url) from None
            is_head = error.operation_name == "HeadObject"
            if verb in ("read", "delete") and (code == "NoSuchKey" or (is_head and status == 404)):
                raise FileNotFoundError(uri) from None
            raise self.refusal(verb, uri, 503 if code in _MAY_PASS else status, f"{status} {code} {message}") from None
        except _NETWORK_ERRORS as error:
            raise Unavailable(f"Could not {verb} {uri}: {type(error).__name__}: {error}") from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            vars(self).pop("_client", None)  # A client never looks for credentials a second time.
            refusal = self.refusal(verb, uri, 401, f"{error}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
            has_server = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
            may_pass = has_server and isinstance(error, exceptions.NoCredentialsError)
            raise (NoCredentials(str(refusal)) if may_pass else refusal) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(f"Could not {verb} {uri}: {error}") from None

    @functools.cached_property
    def _client(self) -> Any:
        return boto3.Session().client("s3", endpoint_url=_tensorflows_endpoint(), config=_CONFIG)


def _tensorflows_endpoint() -> str | None:
    """Where TensorFlow's S3 filesystem has been set up, and boto3 has not."""
    host = os.environ.get("S3_ENDPOINT")
    if not host or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3"):
        return None
    return host if "://" in host else f"{'http' if os.environ.get('S3_USE_HTTPS') == '0' else 'https'}://{host}"


def _address(uri: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket.split(uri), strict=True))
