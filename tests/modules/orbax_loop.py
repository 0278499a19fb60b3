"""A JAX loop that leaves its checkpoints to Orbax, and saves only on notice or at every fourth step."""

import jax.numpy as jnp
import orbax.checkpoint as ocp

from tests.modules import outside
from tfx_flock import training


def run_fn(fn_args):
    config, state = fn_args.custom_config, {"weights": jnp.zeros(3)}
    manager = ocp.CheckpointManager(training.checkpoint_dir(), options=ocp.CheckpointManagerOptions(max_to_keep=2))
    if config.get("mixes"):
        training.restore_checkpoint(state)
    if start := manager.latest_step() or 0:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    for step in range(start + 1, 13):
        state = {"weights": state["weights"] * 0.9 + step}
        outside.note(config, "step", step=step)
        outside.strike(config, step)
        if training.is_preempted() or step % 4 == 0:
            manager.save(step, args=ocp.args.StandardSave(state))
            outside.strike(config, f"saving {step}")
            manager.wait_until_finished()
            training.commit_checkpoint_dir()
    outside.save_result(fn_args, weights=state["weights"].tolist())
