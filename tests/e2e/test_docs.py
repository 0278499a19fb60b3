import dataclasses
import re
import shutil
import types
from pathlib import Path

import pytest
import tensorflow as tf
from tfx.types import Channel, standard_artifacts

import tfx_flock
from tfx_flock import Replicas, Search, cli
from tfx_flock.compat.table import TABLE
from tfx_flock.search.events import EndReason

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/data/state-v1", tmp_path / "out/penguin/pipeline/Tuner/.flock/1")
    monkeypatch.chdir(tmp_path)
    kinds = {"transformed_examples": standard_artifacts.Examples, "transform_graph": standard_artifacts.TransformGraph}
    names = {"transform": types.SimpleNamespace(outputs={key: Channel(type=kind) for key, kind in kinds.items()})}
    for sample in samples(page):
        exec(sample, names)  # noqa: S102 (our own docs)
    assert any(str(getattr(value, "__module__", None) or value).count("tfx_flock") for value in names.values())


def test_the_training_sample_is_a_working_module_file(step):
    for split in ("train", "eval"):
        with tf.io.TFRecordWriter(str(step.root / f"examples/Split-{split}/data.gz"), "GZIP") as writer:
            for x in (-1.0, 0.5, 1.0):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.append(x)
                example.features.feature["y"].float_list.value.append(2 * x)
                writer.write(example.SerializeToString())
    (step.root / "model.py").write_text(samples(ROOT / "docs/training.md")[0])
    step.train("unused", Replicas(workers=2, evaluator=True), properties={"module_file": str(step.root / "model.py")})
    losses = [point.value for point in tfx_flock.training.read_metrics(step.output("model_run"))["evaluator/loss"]]
    assert losses[0] > losses[1] > losses[2]


def test_the_custom_loop_sample_is_pruned(step):
    tuner_fn = """
def tuner_fn(fn_args):
    import types
    return types.SimpleNamespace(tuner=Descent(max_trials=9, seed=1), fit_kwargs={})
"""
    (step.root / "model.py").write_text(samples(ROOT / "docs/tuning.md")[1] + tuner_fn)
    assert 0 < len(step.tune(search=Search(pruner="asha"), properties={"module_file": str(step.root / "model.py")})) < 9


def test_the_reference_names_everything_public(capsys):
    text = (ROOT / "docs/reference.md").read_text()
    public = [name for name in tfx_flock.__all__ if not re.search(rf"(`|### ){name}\b", text)]
    modules = (tfx_flock.training, tfx_flock.cluster, tfx_flock.testing)
    public += [name for module in modules for name in module.__all__ if f".{name}" not in text]
    for name in ("Search", "Replicas", "Local", "Vertex", "Kubernetes", "KubeflowRunner"):
        section = text.partition(f"### {name}\n")[2].partition("\n#")[0]
        documented = {
            word for row in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for word in re.findall(r"\w+", row)
        }
        fields = {field.name for field in dataclasses.fields(getattr(tfx_flock, name))}
        assert documented == fields - (
            {"timeout", "env", "hourly_price", "fallbacks", "fallback_after"}
            if name in ("Vertex", "Kubernetes")
            else set()
        )
    assert set(re.findall(r"^\| `(\w+)`", text.partition("## End reasons")[2].partition("\n#")[0], re.M)) == {
        "end_reason",
        *(reason.value for reason in EndReason),
    }
    with pytest.raises(SystemExit):
        cli.main(["--help"])
    commands = re.findall(r"^    ([a-z-]+)\s", capsys.readouterr().out, re.MULTILINE)
    assert len(commands) == 12
    assert public + [command for command in commands if f"`tfx-flock {command}" not in text] == []


def test_the_patch_sets_are_listed():
    assert re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/compatibility.md").read_text(), re.MULTILINE) == list(TABLE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
