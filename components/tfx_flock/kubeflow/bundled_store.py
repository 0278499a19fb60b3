"""The object store that comes with Kubeflow Pipelines, whose name has changed between releases."""

from __future__ import annotations

import contextlib
import socket
from urllib.parse import urlsplit

ROOT = "minio://mlpipeline/v2/artifacts"
VARIABLE = "AWS_ENDPOINT_URL"
ENDPOINTS = ("http://seaweedfs.kubeflow:9000", "http://minio-service.kubeflow:9000")
"""From 2.16 on, and up to 2.15. A compiled file names the first."""
KEYS = {
    "AWS_ACCESS_KEY_ID": "mlpipeline-minio-artifact/accesskey",
    "AWS_SECRET_ACCESS_KEY": "mlpipeline-minio-artifact/secretkey",
}
_CONNECT_SECONDS = 5


def find() -> str:
    """The endpoint that answers. If the store is down, it is the one whose name exists."""
    named = []
    for endpoint in ENDPOINTS:
        address = urlsplit(endpoint)
        with contextlib.suppress(socket.gaierror):
            socket.getaddrinfo(address.hostname, address.port)
            named.append(endpoint)
            with (
                contextlib.suppress(OSError),
                socket.create_connection((address.hostname, address.port or 80), _CONNECT_SECONDS),
            ):
                return endpoint
    return named[0] if named else ENDPOINTS[0]
