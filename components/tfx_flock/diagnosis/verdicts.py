"""Turns what the replicas have reported, and how their job has ended, into checks. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from tfx_flock.backends.job import FAILED_EXIT, Forbidden, JobState, Status
from tfx_flock.diagnosis.findings import CANNOT_WRITE_EXIT, REPLICAS, Check
from tfx_flock.errors import JobError
from tfx_flock.storage.notes import Cause

_WORST_FIRST = ("failed", "warning", "skipped", "passed")
_REBUILD = "Build the image from the tfx-flock and TFX that run the pipeline, as container/Dockerfile does."
_RIGHTS_FIXES = {
    "vertex": "Grant this account roles/aiplatform.user, and iam.serviceAccounts.actAs on any service_account.",
    "kubernetes": "Bind the Role in deploy/kubernetes/role.yaml to this account, in the job's namespace.",
}


def combined(reports: Mapping[str, Check]) -> Check:
    """The worst of the replicas' reports on one thing, with the name of a replica that it failed on."""
    replica, worst = min(reports.items(), key=lambda pair: _WORST_FIRST.index(pair[1].outcome))
    return Check(worst.name, worst.outcome, f"On {replica}: {worst.detail}", worst.fix) if worst.fix else worst


def refusal(error: JobError, kind: str) -> Check:
    """For a request that the service has not carried out."""
    if isinstance(error, Forbidden):
        return Check("rights", "failed", str(error), _RIGHTS_FIXES.get(kind))
    return Check("start", "failed", str(error), "Correct what that names, or check the service's address and status.")


def image(here: Mapping[str, str], there: Mapping[str, str], imported: Check | None) -> Check | None:
    def pairs(*names: str) -> str:
        return "; ".join(f"{name} is {there.get(name, 'missing')} there, and {here.get(name)} here" for name in names)

    if there.get("tfx-flock") != here.get("tfx-flock"):
        return Check("image", "failed", f"{pairs('tfx-flock')}.", _REBUILD)
    if imported is None or imported.outcome == "failed":
        return imported
    if differing := [
        name for name in ("tfx-flock code", "tfx", "tensorflow", "keras") if there.get(name) != here.get(name)
    ]:
        return Check("image", "warning", f"{pairs(*differing)}.", _REBUILD)
    return Check("image", "passed", f"It has this tfx-flock ({there.get('tfx-flock')}), and TFX {there.get('tfx')}.")


def start(arrived: list[str], status: Status, seconds: float) -> list[Check]:
    """`arrived` are the replicas that have written to the store."""
    if len(arrived) == len(REPLICAS):
        return [Check("start", "passed", "Both replicas have started.")]
    ran = Check("start", "passed", "A replica has started.")
    if status.exit_code == CANNOT_WRITE_EXIT:
        fix = "Let the job's account write under the root. Give it any endpoint and keys in env or secret_env."
        return [ran, Check("replica storage", "failed", f"A replica cannot write there. The job {status}", fix)]
    if status.exit_code == FAILED_EXIT and not arrived:
        detail = f"It has no tfx-flock, or one from before `doctor`, or that cannot be imported. The job {status}"
        return [ran, Check("image", "failed", detail, _REBUILD)]
    late = " and ".join(name for name in REPLICAS if name not in arrived)
    detail = f"Nothing has come from {late}" + (
        ". The job" if status.state.is_final else f" in {seconds:g} s. The job is"
    )
    is_waiting = status.is_queued or status.is_short or (status.state is JobState.PENDING and not status.reason)
    if status.cause in (Cause.STOCKOUT, Cause.WAITED_OUT) or is_waiting:
        fix = "Allow a longer timeout, or ask for more quota or other machines. A step can name those as `fallbacks`."
    elif status.state is JobState.RUNNING:
        fix = "Check that replicas reach this very root, with the same endpoint or volume, and read the job's logs."
    else:
        fix = "Check the image's name, that the job's account may pull it, and that it has `python` on its PATH."
    return [Check("start", "failed", f"{detail} {status}", fix)]


def notice(status: Status, seconds: float) -> Check:
    """For a replica that has exited as it does on a notice, and has not been started again."""
    if status.state is JobState.FAILED and status.cause is Cause.INTERRUPTED:
        return Check(
            "notice", "passed", "The service ends the job when a replica exits on a notice. A step submits another."
        )
    fix = "Have `python` in the image pass on its exit status, and let no other container outlive it."
    if status.state.is_final:
        return Check("notice", "failed", f"A replica's exit on a notice would fail a step. The job {status}", fix)
    detail = f"{seconds:g} s after a replica exited on a notice, it was not started again and its job had not ended."
    return Check("notice", "failed", detail, fix)
