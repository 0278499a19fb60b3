"""JAX training with optax, on the devices of all processes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.modules import outside
from tfx_flock import training

X = np.linspace(-1, 1, 128, dtype="float32").reshape(64, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")
OPTIMIZER = optax.adam(0.01)


def loss_of(params, key, x, y):
    hidden = jnp.tanh(x @ params["first"]) + 0.1 * jax.random.normal(key, (400,))
    return jnp.mean((hidden @ params["second"] - y) ** 2)


@jax.jit
def train_step(state, x, y):
    key, own = jax.random.split(state["key"])
    loss, gradients = jax.value_and_grad(loss_of)(state["params"], own, x, y)
    updates, moments = OPTIMIZER.update(gradients, state["moments"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments, "key": key}, loss


def run_fn(fn_args):
    config = fn_args.custom_config
    if config.get("joins"):
        jax.distributed.initialize()
    mesh = Mesh(np.array(jax.devices()), "rows")

    def spread(array, *axes):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__)

    draws = np.random.RandomState(0)
    first, second = (draws.normal(size=shape).astype("float32") / 20 for shape in ((2, 400), (400, 1)))
    params = {"first": spread(first, None, "rows"), "second": spread(second, "rows")}
    state, start = training.restore_checkpoint(
        {"params": params, "moments": OPTIMIZER.init(params), "key": jax.random.key(0)}
    )
    for step in range(start, 8):
        outside.note(config, "step", step=step, rank=jax.process_index())
        outside.strike(config, f"{jax.process_index()}:{step}")
        rows = slice(8 * step, 8 * step + 8)
        state, loss = train_step(state, spread(X[rows], "rows"), spread(Y[rows], "rows"))
        training.save_checkpoint(state, step + 1)
    totals = jax.jit(lambda tree: jax.tree.map(lambda each: jnp.abs(each).sum(), tree))(state["params"])
    outside.save_result(fn_args, loss=float(loss), totals=[float(each) for each in totals.values()])
