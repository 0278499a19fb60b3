"""The example pipelines. The text example downloads its model from the Hugging Face Hub."""

import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "least"), [("pytorch", 0.9), ("text", 0.7)])
def test_an_example_learns_its_task(name, least, tmp_path, monkeypatch, capsys, warm):
    monkeypatch.setattr(sys, "argv", ["pipeline.py", "--out", str(tmp_path)])
    assert runpy.run_path(str(Path(__file__).parents[2] / "pipelines" / name / "pipeline.py"))["main"]() == 0
    assert float(capsys.readouterr().out.rpartition("Held-out accuracy:")[2]) > least
