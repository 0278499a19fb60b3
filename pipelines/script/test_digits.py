"""How a project can test its own module file. Run it with `pytest test_digits.py`."""

from pathlib import Path

import keras

import tfx_flock

MODULE = Path(__file__).with_name("digits.py")
HERE = tfx_flock.Local(in_process=True)


def test_the_module_runs_through_to_its_export():
    tfx_flock.rehearse(MODULE, backend=HERE)


def test_the_tuned_model_learns(tmp_path):
    tuned = tfx_flock.tune(MODULE, root=tmp_path, custom_config={"trials": 2}, backend=HERE)
    trained = tfx_flock.train(MODULE, root=tmp_path, hyperparameters=tuned, backend=HERE)

    assert list(tuned.trials.status) == ["completed", "completed"]
    assert trained.metrics["val_accuracy"] > 0.8
    model = keras.saving.load_model(f"{trained.model_path}/model.keras")
    assert model.layers[0].units == tuned.best_hyperparameters["units"]
