"""Checkpoints of a custom loop in PyTorch or JAX. Those of a TensorFlow loop are in `keras.custom_loops`.

| File | Job |
|---|---|
| `kinds` | Tells such a loop's state from TensorFlow's |
| `stateful` | Reads and sets the objects that keep state of their own, such as modules and optimizers |
| `trees` | Writes the state that a loop gives as JSON, and reads it back |
| `scope`, `local_names` | Finds what else a loop can reach, and which of its local variables outlive a round |
| `surroundings` | Saves that too, or names what a restart would lose |
| `checkpoints` | Saves and restores all that, in step with the other workers |
"""
