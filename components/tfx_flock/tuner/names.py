"""The names of a search's processes."""

COORDINATOR = "chief"
"""The name of its process and log, after the replica that it runs on."""


def worker_name(number: int) -> str:
    return f"worker-{number}"


def slot_name(number: int, workers_per_trial: int) -> str:
    """What the coordinator calls the workers that run one trial at a time."""
    return worker_name(number) if workers_per_trial == 1 else f"group-{number}"


def leader_of(slot: str, workers_per_trial: int) -> str:
    return worker_name(int(slot.rpartition("-")[2]) * workers_per_trial)
