"""What is captured from a training run so that it can carry on, and how that is stored."""
