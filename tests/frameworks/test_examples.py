"""The example pipelines. The text example downloads its model from the Hugging Face Hub."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tfx_flock


@pytest.mark.parametrize(("name", "least"), [("pytorch", 0.9), ("text", 0.7)])
def test_an_example_learns_its_task(name, least, tmp_path, monkeypatch, capsys, warm):
    monkeypatch.setattr(sys, "argv", ["pipeline.py", "--out", str(tmp_path)])
    assert runpy.run_path(str(Path(__file__).parents[2] / "pipelines" / name / "pipeline.py"))["main"]() == 0
    assert float(capsys.readouterr().out.rpartition("Held-out accuracy:")[2]) > least


def test_a_pytorch_module_is_rehearsed_and_marked_if_it_diverges(tmp_path, warm, capsys):
    module = Path(__file__).parents[1] / "modules/torch_plain.py"
    tfx_flock.rehearse(module, custom_config={"notes": str(tmp_path), "rate": 0.01})
    assert json.loads((tmp_path / "steps.jsonl").read_text())["count"] == 3
    for rate, has_nan in ((0.01, None), (1e30, 1)):
        config = {"notes": str(tmp_path), "rate": rate}
        trained = tfx_flock.train(module, root=tmp_path, custom_config=config, replicas=tfx_flock.Replicas(workers=2))
        assert trained.properties.get("has_nan") == has_nan


@pytest.mark.parametrize(("rates", "has_nan"), [([0.1, 0.1, 1e30], 1), ([1e30, 1e30, 0.1], None)])
def test_of_several_pytorch_models_the_last_is_judged(tmp_path, rates, has_nan):
    def fit(rate):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.ones(1)) ** 2).backward()
            optimizer.step()
        return model

    def run_fn(fn_args):
        Path(fn_args.serving_model_dir).mkdir()
        torch.save([fit(rate) for rate in rates][-1].state_dict(), f"{fn_args.serving_model_dir}/model.pt")

    assert tfx_flock.train(run_fn, root=tmp_path).properties.get("has_nan") == has_nan
