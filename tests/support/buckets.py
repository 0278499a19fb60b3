"""Real bucket servers on loopback, each behind a front. scripts/install-buckets.sh installs them."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.front import CloudStorageFront, S3Front
from tests.support.waiting import until
from tfx_flock.processes.children import die_with_parent
from tfx_flock.processes.resources import Ports
from tfx_flock.storage.location import Location
from tfx_flock.storage.stores import table

TOOLS = Path(os.environ.get("TEST_BUCKET_TOOLS") or Path(__file__).parents[2] / ".tools")
BUCKET = "flock"
READER = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
"""May read and list, and not write."""
_OWNER = {"AWS_ACCESS_KEY_ID": "owner", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
_NO_OTHER_CREDENTIALS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "no_proxy": "*",
}


def fresh(scheme):
    return Location(f"{scheme}://{BUCKET}/{secrets.token_hex(4)}")


@contextlib.contextmanager
def environment(variables):
    with mock.patch.dict(os.environ, variables):
        table._made.cache_clear()
        yield
    table._made.cache_clear()


@contextlib.contextmanager
def gcs_emulator():
    """Gives its port."""
    with contextlib.closing(Ports()) as ports:
        port = ports.take()
        options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--quiet", f"--default-bucket={BUCKET}"]
        with running([TOOLS / "gcs/bin/gcp-storage-emulator", "start", *options], port):
            yield port


@contextlib.contextmanager
def cloud_storage():
    with gcs_emulator() as port, CloudStorageFront(port).start() as front:
        with environment({**_NO_OTHER_CREDENTIALS, "STORAGE_EMULATOR_HOST": front.url}):
            yield front
        front.shutdown()


@contextlib.contextmanager
def seaweedfs(host="127.0.0.1", port=0):
    with contextlib.closing(Ports()) as ports, tempfile.TemporaryDirectory() as folder:
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": "not-a-secret"}], "actions": actions}
            for name, actions in {"owner": ["Admin"], "reader": ["Read", "List"]}.items()
        ]
        Path(folder, "users.json").write_text(json.dumps({"identities": identities}))
        taken = {
            f"{part}.port{grpc}": ports.take() for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
        }
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "s3.port.iceberg": 0,
            **taken,
        }
        options |= {"dir": folder, "s3.config": f"{folder}/users.json", "master.volumeSizeLimitMB": 256}
        options |= {"master.raftHashicorp": "true", "volume.minFreeSpace": "1MiB", "volume.max": 100}
        options |= {f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("filer", "s3")}
        command = [TOOLS / "buckets/bin/weed", "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
        with running(command, taken["s3.port"]), S3Front(taken["s3.port"], port, host).start() as front:
            with environment({**_NO_OTHER_CREDENTIALS, **_OWNER, "AWS_ENDPOINT_URL": front.url}):
                import boto3

                boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
                fresh("s3").within(60).write(b"The first write waits for a volume.")
                yield front
            front.shutdown()


@contextlib.contextmanager
def running(command, port):
    assert command[0].exists(), f"{command[0]} is missing. The suite's make target installs it."
    owner = os.getpid()
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        options = {"cwd": folder, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, preexec_fn=lambda: die_with_parent(owner, signal.SIGKILL), **options)

        def is_listening():
            assert process.poll() is None, Path(log.name).read_text()[-3000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            until(is_listening)
            yield process
        finally:
            process.kill()
            process.wait(10)
