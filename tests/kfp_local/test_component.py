"""`tune` and `train` inside a plain Kubeflow Pipelines component. scripts/test-image.sh runs it, on TFX 1.21."""

from pathlib import Path

import keras


def test_kfps_local_runner_gets_the_tuned_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "pipelines/script")
    monkeypatch.chdir(tmp_path)
    import kfp_pipeline

    outputs = kfp_pipeline.main(str(tmp_path))
    assert outputs["Output"] > 0.8
    model = keras.saving.load_model(f"{outputs['model'].path}/model.keras")
    assert model.layers[0].units == outputs["model"].metadata["units"]
