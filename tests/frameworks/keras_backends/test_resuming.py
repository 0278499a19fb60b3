"""Fits on the backend that KERAS_BACKEND names, interrupted at any step, beside the same fits with nothing of ours."""

import keras
import numpy as np
import pytest

from tests.support.restarts import Job, X, Y, rows

BACKEND = keras.backend.backend()
FAULTS = {3: "notice", 10: "kill", 15: "notice"}


def network(*layers, optimizer=None, **options):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(300), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((2,)), *(make() for make in layers), *stack, keras.layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.Adam(0.01), "mse", metrics=["mae"], **options)
    return model


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(16)

    def __len__(self):
        return 4

    def __getitem__(self, number):
        chosen = self.order[4 * number : 4 * number + 4]
        return X[chosen] + np.random.normal(size=(4, 2)).astype("float32"), Y[chosen]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def endless():
    while True:
        chosen = np.random.choice(16, 4)
        yield X[chosen], Y[chosen]


def arrays():
    return network(), {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)}


def with_callbacks():
    model, arguments = arrays()
    stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    return model, {**arguments, "callbacks": [keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9), stopping]}


def mixed_precision():
    optimizer = keras.optimizers.AdamW(0.01, use_ema=True, gradient_accumulation_steps=3)
    return network(lambda: keras.layers.Dense(2, dtype="bfloat16"), optimizer=optimizer), arrays()[1]


def of_its_backend():
    if BACKEND == "jax":
        return network(steps_per_execution=3), {"x": X, "y": Y, "batch_size": 1, "validation_split": 0.25}
    import torch

    model = network(lambda: keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(2)))
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return model, {"x": torch.utils.data.DataLoader(data, 4, shuffle=True)}


CASES = {
    "callbacks": with_callbacks,
    "mixed_precision": mixed_precision,
    "sequence": lambda: (network(), {"x": Batches()}),
    "generator": lambda: (network(), {"x": endless(), "steps_per_epoch": 4}),
    "dataset": lambda: (network(), {"x": rows().shuffle(16, seed=1).batch(4), "validation_data": rows().batch(8)}),
    "of_its_backend": of_its_backend,
}


@pytest.mark.usefixtures("unseeded_afterwards")
@pytest.mark.parametrize("case", CASES)
def test_an_interrupted_fit_ends_as_a_calm_one(tmp_path, case):
    job = Job(tmp_path, FAULTS)

    def train():
        model, arguments = CASES[case]()
        callbacks = [*arguments.pop("callbacks", ()), job.counter()]
        history = model.fit(**arguments, epochs=5, verbose=0, callbacks=callbacks)
        extras = [each.tolist() for each in getattr(model, "buffers", list)()]
        return history.history, [each.tolist() for each in model.get_weights()], extras

    calm = job.calmly(train)
    assert job.run(train) == calm
    assert job.steps == job.calm_steps + 2
    assert "WARNING" not in job.output
    assert "for certain" not in job.output
