"""The backend against an unreliable service, and the emulator against the service's documented rules."""

import contextlib
import dataclasses
import socketserver
import struct
import threading

import pytest
from google.api_core import exceptions
from google.cloud import aiplatform_v1 as api

from tests.support.waiting import ending_of, until
from tfx_flock import JobError, Vertex
from tfx_flock.backends.job import Job, JobState
from tfx_flock.backends.vertex import backend as vertex
from tfx_flock.processes.resources import Ports
from tfx_flock.testing import VertexEmulator
from tfx_flock.testing.host_names import HostNames

SETTINGS = Vertex(project="demo", region="us-central1", image="image")
PARENT = "projects/demo/locations/us-central1"
JOB = Job("ab12", "title", "timeit", "import time; time.sleep(60)")


def states(emulator):
    return [job.state.name.removeprefix("JOB_STATE_") for job in emulator.jobs]


def create(*scripts, **fields):
    pools = [
        {
            "machine_spec": {"machine_type": "m"},
            "replica_count": 1,
            "container_spec": {"image_uri": "i", "command": ["sh", "-c", script]},
        }
        for script in scripts
    ]
    job = {"display_name": "job", "job_spec": {"worker_pool_specs": pools}, **fields}
    return vertex.VertexBackend(SETTINGS)._client.create_custom_job(parent=PARENT, custom_job=job, timeout=30).name


def finish(name):
    return ending_of(vertex.VertexBackend(SETTINGS), name)


@pytest.mark.parametrize("code", ["UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED"])
@pytest.mark.parametrize("after_effect", [False, True])
def test_a_failed_create_gives_exactly_one_job(emulator, code, after_effect):
    emulator.inject_error("create", code, after_effect=after_effect)
    emulator.inject_error("list", code)
    emulator.inject_error("get", code, times=2)
    backend = vertex.VertexBackend(SETTINGS)
    name = backend.submit(JOB)
    assert [job.name for job in emulator.jobs] == [name]
    assert not backend.status(name).state.is_final


def test_a_twin_that_a_lagging_list_hid_is_cancelled():
    with VertexEmulator(list_lag=3, page_size=1) as emulator:
        emulator.inject_error("create", "UNAVAILABLE", after_effect=True)
        backend = vertex.VertexBackend(SETTINGS)
        name = backend.submit(JOB)
        until(lambda: backend.status(name) and states(emulator) == ["CANCELLED", "RUNNING"])
        assert name == emulator.jobs[1].name


def test_a_permanent_error_is_not_retried(emulator):
    emulator.inject_error("create", "PERMISSION_DENIED")
    with pytest.raises(JobError, match=r"could not create the job in projects/demo.*403"):
        vertex.VertexBackend(SETTINGS).submit(JOB)
    assert emulator.jobs == []


def test_each_job_state_is_handled():
    found = {
        state.name.removeprefix("JOB_STATE_"): vertex.status_of(api.CustomJob(state=state)).state
        for state in api.JobState
    }
    assert {name: state for name, state in found.items() if state.is_final} == {
        "SUCCEEDED": JobState.SUCCEEDED,
        "CANCELLED": JobState.CANCELLED,
        **dict.fromkeys(["FAILED", "EXPIRED", "PARTIALLY_SUCCEEDED"], JobState.FAILED),
    }


def test_the_emulator_validates(emulator):
    with pytest.raises(exceptions.InvalidArgument, match="label 'Bad'"):
        create("true", labels={"Bad": "x"})
    with pytest.raises(exceptions.InvalidArgument, match="one to four pools"):
        create()
    assert emulator.jobs == []


def test_the_emulator_pages_and_filters():
    with VertexEmulator(page_size=2):
        for number in range(5):
            finish(
                create(
                    "exit 1" if number == 4 else "true",
                    display_name=f"job-{number}",
                    labels={"odd": "y"} if number % 2 else {},
                )
            )
        client = vertex.VertexBackend(SETTINGS)._client

        def listed(text):
            return "".join(job.display_name[-1] for job in client.list_custom_jobs({"parent": PARENT, "filter": text}))

        assert len(list(client.list_custom_jobs(parent=PARENT).pages)) == 3
        assert listed('display_name:"job-*" AND create_time>"2020-01-01T00:00:00Z"') == "43210"
        assert listed("labels.odd=y") == listed("labels.odd:*") == "31"
        assert listed('NOT labels.odd:* AND state!="JOB_STATE_FAILED"') == "20"
        assert listed('display_name="job-0" OR display_name="job-1" AND labels.odd=y') == "1"
        with pytest.raises(exceptions.InvalidArgument):
            listed("colour=red")
        with pytest.raises(exceptions.InvalidArgument):
            listed("labels.odd=12e4")


@pytest.mark.parametrize(("ending", "starts"), [("exit 1", 1), ("exit 139", 4), ("exit 143", 1), ("kill -9 $$$$", 1)])
def test_the_emulator_restarts_as_the_service_does(emulator, ending, starts):
    name = create(f"echo started; {ending}")
    assert finish(name).state is JobState.FAILED
    assert emulator.logs(name)["workerpool0-0"].count("started") == starts


def test_a_lone_replica_has_vertexs_variables_and_its_own_temporary_directory(emulator):
    name = create('echo "${TF_CONFIG-unset} $CLOUD_ML_JOB_ID $TMPDIR $CLUSTER_SPEC"')
    finish(name)
    tf_config, job_id, temporary, spec = emulator.logs(name)["workerpool0-0"].split(" ", 3)
    assert (tf_config, job_id, "container-" in temporary) == ("unset", "1", True)
    assert spec.startswith('{"cluster": {"chief": ["127.0.0.1:')


def test_the_service_ends_a_job_at_its_timeout(emulator):
    name = vertex.VertexBackend(dataclasses.replace(SETTINGS, timeout=1)).submit(JOB)
    assert "scheduling.timeout" in finish(name).reason


def test_a_replicas_name_leads_to_its_listed_port_alone(emulator):
    program = (
        "import json, os, socket, time; server = socket.create_server(('', 0)); "
        "host = json.loads(os.environ['TF_CONFIG'])['cluster']['chief'][0].split(':')[0]; "
        "line = socket.create_connection((host, server.getsockname()[1])); time.sleep(60)"
    )
    assert "Vertex exposes no such port" in finish(create(f'python -c "{program}"', "sleep 60")).reason


def test_no_job_takes_the_name_of_another_jobs_port():
    """The other job's connections, which linger for a minute, would pass for its own strays."""
    with contextlib.closing(Ports()) as ports:
        addresses = {HostNames(ports, has_peers=True).add() for _ in range(400)}
    assert len({address.split(":")[0] for address in addresses}) == len(addresses)


@pytest.mark.timeout(15)
def test_a_name_that_does_not_resolve_is_not_waited_out_as_an_outage(monkeypatch):
    """At the emulator's pace, an outage is waited out for 18 s."""

    class NoSuchName(socketserver.BaseRequestHandler):
        def handle(self):
            query, reply = self.request
            question = query[12 : query.index(0, 12) + 5]
            reply.sendto(query[:2] + struct.pack("!5H", 0x8183, 1, 0, 0, 0) + question, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), NoSuchName) as dns:
        threading.Thread(target=dns.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "TFX_FLOCK_VERTEX_EMULATOR_HOST", f"dns://127.0.0.1:{dns.server_address[1]}/vertex.invalid:1"
        )
        with pytest.raises(JobError, match=r"vertex\.invalid"):
            vertex.VertexBackend(SETTINGS).find("ab12")
        dns.shutdown()
