"""The example pipelines. The text example downloads its model from the Hugging Face Hub."""

import json
import runpy
import sys
from pathlib import Path

import pytest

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
