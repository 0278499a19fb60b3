"""A replica's side of a job: its supervisor's tools, and the processes that run user code."""
