"""Short forms of what `doctor` returns."""


def outcomes(diagnosis):
    return {check.name: check.outcome for check in diagnosis.checks}


def failures(diagnosis):
    failed = [check for check in diagnosis.checks if check.outcome == "failed"]
    assert all(check.fix for check in failed)
    assert diagnosis.ok == (not failed)
    return {check.name: str(check) for check in failed}
