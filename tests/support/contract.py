"""What every backend must do. A subclass supplies a `settings` fixture."""

import json
import secrets

import pytest

from tests.support.waiting import ending_of, is_alive, until
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job, JobState
from tfx_flock.storage.notes import Cause

AWKWARD = "$(TFX) $$ $$(x) 'q' \"d\" ; é\n"


class BackendContract:
    restarts_replicas = True

    @pytest.fixture(autouse=True)
    def prepare(self, settings, tmp_path):
        self.backend, self.names = backends.connect(settings), []
        self.folder = tmp_path / "a $(TFX) folder"
        self.folder.mkdir()
        yield
        for name in self.names:
            self.backend.cancel(name)

    def job(self, script, **counts):
        env = {"TFX": "expanded", "TEXT": AWKWARD}
        job = Job(
            secrets.token_hex(12),
            "Ünïcode pipeline_1 " * 9,
            "tests.support.script_replica",
            str(self.folder),
            env=env,
            **counts,
        )
        (self.folder / "script.json").write_text(json.dumps({"replicas": sum(job.counts.values()), **script}))
        return job

    def submit(self, job):
        self.names.append(self.backend.submit(job))
        return self.names[-1]

    def finish(self, name):
        return ending_of(self.backend, name)

    def seen(self):
        return {file.name.removesuffix(".seen"): json.loads(file.read_text()) for file in self.folder.glob("*.seen")}

    def assert_nothing_runs(self, name):
        self.backend.cancel(name)
        until(lambda: not any(is_alive(replica["pid"]) for replica in self.seen().values()), 60)

    def test_render_is_plain_data_and_starts_nothing(self):
        job = self.job({})
        assert json.loads(json.dumps(self.backend.render(job))) == self.backend.render(job)
        assert self.backend.find(job.key) is None

    def test_a_lone_replica_is_the_chief_and_gets_its_text_unchanged(self):
        assert self.finish(self.submit(self.job({"chief": ["succeed"]}))).state is JobState.SUCCEEDED
        (replica,) = self.seen().values()
        assert (replica["is_chief"], replica["text"]) == (True, AWKWARD)

    def test_all_roles_see_one_cluster_and_the_chiefs_exit_ends_the_job(self):
        name = self.submit(self.job({"chief": ["succeed"]}, workers=3, parameter_servers=1, evaluator=True))
        assert self.finish(name).state is JobState.SUCCEEDED
        seen = self.seen()
        assert sorted(seen) == ["chief.0", "evaluator.0", "ps-0.0", "worker-0.0", "worker-1.0"]
        assert all(replica["cluster"] == seen["chief.0"]["cluster"] for replica in seen.values())
        assert {role: len(hosts) for role, hosts in seen["chief.0"]["cluster"].items()} == {
            "chief": 1,
            "worker": 2,
            "ps": 1,
        }
        self.assert_nothing_runs(name)

    @pytest.mark.parametrize("failing", ["worker-0", "evaluator"])
    def test_any_replicas_failure_fails_the_job_with_a_reason(self, failing):
        name = self.submit(self.job({failing: ["fail"]}, workers=2, evaluator=True))
        status = self.finish(name)
        assert (status.state, status.cause, status.exit_code) == (JobState.FAILED, Cause.PERMANENT, 1)
        assert "1" in status.reason
        assert len(self.seen()) == 3, "nothing was started twice"
        self.assert_nothing_runs(name)

    def test_a_killed_replica_is_started_again_in_the_same_place_or_the_job_is_interrupted(self):
        status = self.finish(self.submit(self.job({"chief": ["die", "succeed"]}, workers=2)))
        seen = self.seen()
        if not self.restarts_replicas:
            assert (status.cause, sorted(seen)) == (Cause.INTERRUPTED, ["chief.0", "worker-0.0"])
            return
        assert status.state is JobState.SUCCEEDED
        assert sorted(seen) == ["chief.0", "chief.1", "worker-0.0"]
        assert seen["chief.0"]["cluster"] == seen["chief.1"]["cluster"]

    def test_a_job_is_submitted_once_found_by_its_key_and_cancelled(self):
        job = self.job({}, workers=2)
        name = self.submit(job)
        assert self.submit(job) == name == self.backend.find(job.key)
        until(lambda: len(self.seen()) == 2 and self.backend.status(name).state is JobState.RUNNING)
        self.backend.cancel(name)
        assert self.finish(name).state is JobState.CANCELLED
        assert sorted(self.seen()) == ["chief.0", "worker-0.0"]
        self.assert_nothing_runs(name)
