"""The job description, one module for each backend, and the loop that watches a job."""
