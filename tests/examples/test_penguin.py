"""The example, run here and compiled for the pipeline services."""

import importlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf

EXAMPLE = Path(__file__).parent.parent.parent / "pipelines/penguin"


@pytest.fixture
def example(monkeypatch, warm):
    monkeypatch.syspath_prepend(EXAMPLE)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["pipeline.py", *map(str, words)])
        return runpy.run_path(str(EXAMPLE / "pipeline.py"))["main"]()

    return run


def run_compiled(job, task_name, artifacts, folder, parameters):
    """Fills in the task's placeholders as Vertex Pipelines would, and runs its command's module."""
    spec = job["pipelineSpec"]
    task = spec["root"]["dag"]["tasks"][task_name]
    component = spec["components"][task["componentRef"]["name"]]
    container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
    given = {**job["runtimeConfig"]["parameters"], **parameters}
    inputs = {
        "parameters": {
            name: given[source["componentInputParameter"]]
            if "componentInputParameter" in source
            else source["runtimeValue"]["constantValue"]
            for name, source in task["inputs"]["parameters"].items()
        },
        "artifacts": {
            name: artifacts[
                source["taskOutputArtifact"]["producerTask"], source["taskOutputArtifact"]["outputArtifactKey"]
            ]
            for name, source in task["inputs"]["artifacts"].items()
        },
    }
    outputs = {
        name: {
            "artifacts": [
                {"name": f"{task_name}/{name}", "uri": str(folder / task_name / name), "type": output["artifactType"]}
            ]
        }
        for name, output in component["outputDefinitions"]["artifacts"].items()
    }
    result = folder / task_name / "executor_output.json"
    filled = json.dumps({"inputs": inputs, "outputs": {"artifacts": outputs, "outputFile": str(result)}})
    python, dash_m, module, *words = (
        word.replace("{{$}}", filled) for word in container["command"] + container["args"]
    )
    assert (python, dash_m) == ("python", "-m")
    entry = importlib.import_module(module)
    entry.main(entry._parse_flags([word for word in words if word]))
    artifacts.update({(task_name, name): output for name, output in outputs.items()})
    return json.loads(result.read_text())["artifacts"]


@pytest.mark.timeout(600)
def test_it_runs_here_and_its_compiled_steps_run_on_the_emulator(example, emulator, tmp_path, capsys):
    assert example("--out", tmp_path) == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"Held-out accuracy: +(\S+)", printed)[1]) >= 0.9
    assert tf.saved_model.contains_saved_model(re.search(r"Pushed model: +(\S+)", printed)[1])
    assert emulator.jobs == []

    assert example("--backend", "vertex", "--compile", tmp_path / "job.json", "--out", tmp_path) == 0
    job = json.loads((tmp_path / "job.json").read_text())
    made = job["pipelineSpec"]["components"]["Transform"]["outputDefinitions"]["artifacts"]
    artifacts = {}
    for name in ("transformed_examples", "transform_graph"):
        (uri,) = (tmp_path / "pipeline/Transform" / name).iterdir()
        metadata = {"split_names": '["train", "eval"]'} if name == "transformed_examples" else {}
        artifacts["Transform", name] = {
            "artifacts": [{"name": name, "uri": str(uri), "type": made[name]["artifactType"], "metadata": metadata}]
        }
    parameters = {"replicas": {"stringValue": '{"workers": 1}'}}
    run_compiled(job, "Tuner", artifacts, tmp_path / "run", parameters)
    published = run_compiled(job, "Trainer", artifacts, tmp_path / "run", parameters)

    assert tf.saved_model.contains_saved_model(str(tmp_path / "run/Trainer/model/Format-Serving"))
    assert [len(job.job_spec.worker_pool_specs) for job in emulator.jobs] == [2, 1]
    assert emulator.jobs[1].name in published["model"]["artifacts"][0]["metadata"].values()
