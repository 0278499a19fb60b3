"""The executor's side of a job: check, submit, follow, close."""
