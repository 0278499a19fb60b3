"""What the Tuner and the Trainer share: launching a job, and being one of its replicas."""
