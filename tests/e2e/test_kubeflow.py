"""Compiled pipelines on the stand-in server, beside the same pipelines under TFX's own runner."""

import contextlib
import json
import os
import random
import socket
from pathlib import Path

import kfp.components
import pytest
import yaml
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx import v1 as tfx
from tfx.dsl.component.experimental import container_component, placeholders
from tfx.dsl.control_flow.for_each import ForEach
from tfx.types import channel, standard_artifacts
from tfx.utils import json_utils

from tests.kubeflow import launcher
from tests.kubeflow.launcher import MemoryStore
from tests.kubeflow.server import Server, StepFailed
from tests.modules.own_components import Ledger, Read, Write
from tfx_flock import ConfigError, KubeflowRunner, Tuner, Vertex
from tfx_flock.kubeflow import __main__ as entry_point
from tfx_flock.kubeflow import bundled_store
from tfx_flock.kubeflow.task import Task
from tfx_flock.processes.resources import Ports

AWKWARD = "$(HOME) $$ {{workflow.name}} {{$}} 'q' \"é\""
FIXTURE = Path(__file__).parent.parent / "data/kubeflow-v1.yaml"
Parameter = tfx.dsl.experimental.RuntimeParameter


@pytest.fixture
def server(warm):
    return Server(MemoryStore(), default_root="s3://bucket/root")


@pytest.fixture
def compiled(tmp_path):
    def make(components, root="s3://bucket/root", runner=(), **options):
        pipeline = tfx.dsl.Pipeline("demo", root, components=components, **options)
        KubeflowRunner(image="image", output=tmp_path / "pipeline.yaml", **dict(runner)).run(pipeline)
        return tmp_path / "pipeline.yaml"

    return make


def writer(**changes):
    return Write(**{"rows": 1, "text": "", "flags": [True], **changes})


def notes_in(folder):
    return {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}


def own_steps(notes, source, rows):
    notes.mkdir()
    write = Write(rows=rows, text=AWKWARD, flags=[True, False]).with_id("1st_writer")
    ledger, said = write.outputs["ledger"], {"notes": str(notes)}
    old = tfx.dsl.Importer(source, Ledger, properties={"rows": 3}, custom_properties={"large": 5}).with_id("old.one")
    joined = channel.union([ledger, write.outputs["nothing"], old.outputs["result"]])
    steps = [write, old, Read(**said, ledgers=joined, title=write.outputs["name"].future()[0].value).with_id("union")]
    with tfx.dsl.Cond(write.outputs["share"].future()[0].value > 0.5):
        steps.append(parts := Read(**said, ledgers=ledger, title="in two parts").with_id("taken"))
    with tfx.dsl.Cond(ledger.future()[0].custom_property("whole") < 1):
        steps.append(skipped := Read(**said, ledgers=ledger).with_id("not_taken"))
    steps.append(Read(**said, ledgers=parts.outputs["copy"]).with_id("after-taken"))
    return [*steps, Read(**said, ledgers=skipped.outputs["copy"]).with_id("after_not_taken")]


def test_own_components_see_what_they_see_under_tfxs_own_runner(server, compiled, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pipeline.py"])
    (tmp_path / "old").mkdir()
    (tmp_path / "old/file").write_text("imported")
    server.store.put("elsewhere", "old/file", b"imported")
    connection = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(tmp_path / "metadata.db"))
    steps = own_steps(tmp_path / "stock", str(tmp_path / "old"), 7)
    tfx.orchestration.LocalDagRunner().run(tfx.dsl.Pipeline("demo", str(tmp_path / "root"), connection, steps))

    file = compiled(own_steps(tmp_path / "ours", Parameter("source", str), Parameter("rows", int, 2)))
    assert set(kfp.components.load_component_from_file(str(file)).component_spec.inputs) == {"source", "rows"}
    server.run(file, source="s3://elsewhere/old", rows=7)

    assert sorted(notes_in(tmp_path / "stock")) == ["after-taken.json", "taken.json", "union.json"]
    assert notes_in(tmp_path / "ours") == notes_in(tmp_path / "stock")


def test_parameters_inside_a_custom_config_get_their_values(server, compiled, tmp_path):
    name, steps = Parameter("name", str, "a"), Parameter("steps", int, 1)
    config = {"name": name, "path": f"/data/{name}/x", "list": [steps, Parameter("rate", float, 0.5)], "plain": "$$"}
    write = writer()
    read = Read(notes=str(tmp_path), ledgers=write.outputs["ledger"], custom_config=json_utils.dumps(config))
    server.run(compiled([write, read]), name='b"', steps=3)
    given = notes_in(tmp_path)["Read.json"]["custom_config"]
    assert given == json.dumps({"list": [3, 0.5], "name": 'b"', "path": '/data/b"/x', "plain": "$$"})


def test_a_step_is_retried_and_cached_only_as_asked(server, compiled, tmp_path):
    step = writer(fails_once_by=str(tmp_path / "failed"))
    with pytest.raises(StepFailed, match="ConnectionError: the first try fails"):
        server.run(compiled([step]))
    for server.version, named, pods in (((2, 17), None, 1), ((2, 18), "2.18.2", 2), ((2, 15), "2.15", 2)):
        (tmp_path / "failed").rmdir()
        server.cache.clear()
        file = compiled([step], runner={"retries": 1, "server_version": named}, enable_cache=True)
        bucket, folder = launcher.split(server.run(file)["Write"]["ledger"]["uri"])
        assert (server.tries, server.store.keys(bucket, folder)) == ({"Write": pods}, [f"{folder}/entries.json"])
    server.run(file)
    assert server.tries == {"Write": 0}


def test_the_bundled_store_is_found_under_either_name(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as store, contextlib.closing(Ports()) as ports:
        up, down = (f"http://127.0.0.1:{port}" for port in (store.getsockname()[1], ports.take()))
        for endpoints, found in (((up, down), up), ((down, up), up), (("http://", down), down)):
            monkeypatch.setattr(bundled_store, "ENDPOINTS", endpoints)
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoints[0])
            task = entry_point._with_its_store(Task(1, "", {}, env={"AWS_ENDPOINT_URL": endpoints[0]}))
            assert task.env["AWS_ENDPOINT_URL"] == os.environ["AWS_ENDPOINT_URL"] == found


def test_a_large_module_needs_a_root_that_is_named(compiled, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/model.py").write_text(f"WORDS = {random.Random(0).randbytes(30_000).hex()!r}")
    examples = tfx.components.CsvExampleGen("minio://mlpipeline/data")
    with pytest.raises(ConfigError, match="private-artifacts/NAMESPACE"):
        compiled([examples, Tuner(examples.outputs["examples"], module_file=str(tmp_path / "code/model.py"))], root="")


def test_what_only_the_run_can_know_is_refused_then(server, compiled):
    model = tfx.dsl.Importer("s3://bucket/model", standard_artifacts.Model)
    file = compiled([model, tfx.components.Pusher(model.outputs["result"], push_destination=Parameter("to", str))])
    with pytest.raises(StepFailed, match="would lose /serving"):
        server.run(file, to='{"filesystem": {"baseDirectory": "/serving"}}')
    with pytest.raises(StepFailed, match="compiled for s3://bucket/root, and this run writes to minio://"):
        server.run(compiled([writer()]), root="minio://mlpipeline/v2/artifacts")


def test_a_step_whose_module_could_have_changed_is_never_cached(compiled):
    examples = tfx.dsl.Importer("s3://bucket/examples", standard_artifacts.Examples)
    steps = [
        tfx.components.Trainer(examples=examples.outputs["result"], **code).with_id(name)
        for name, code in {"given": {"module_file": Parameter("module", str)}, "fixed": {"run_fn": "a.b"}}.items()
    ]
    tasks = next(yaml.safe_load_all(compiled([examples, *steps], enable_cache=True).read_text()))["root"]["dag"][
        "tasks"
    ]
    assert [tasks[name]["cachingOptions"]["enableCache"] for name in ("given", "fixed")] == [False, True]


def test_a_container_gets_the_launchers_copies(server, compiled):
    count = container_component.create_container_component(
        name="Count",
        image="busybox",
        inputs={"ledger": Ledger},
        outputs={"result": Ledger},
        parameters={"word": str, "fixed": str},
        command=[
            *("sh", "-c", 'echo "$0 $1 $(cat "$2"/*)" > "$3"'),
            *map(placeholders.InputValuePlaceholder, ("word", "fixed")),
            placeholders.InputUriPlaceholder("ledger"),
            placeholders.OutputUriPlaceholder("result"),
        ],
    )
    server.store.put("bucket", "old/file", b"imported")
    old = tfx.dsl.Importer("s3://bucket/old", Ledger)
    file = compiled([old, count(ledger=old.outputs["result"], word=Parameter("word", str), fixed="$$")])
    assert server.read(server.run(file, word="given")["Count"]["result"]) == b"given $$ imported\n"


def test_a_file_of_the_first_format_still_runs(server):
    outputs = server.run(FIXTURE, rows=4)["Write"]
    assert json.loads(server.read(outputs["ledger"], "entries.json")) == [4, "text", [True]]
    assert (outputs["ledger"]["metadata"]["rows"], server.read(outputs["share"])) == (4, b"0.5")


def test_compiling_twice_gives_one_file_and_leaves_the_components_alone(compiled, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/model.py").write_text("def tuner_fn(fn_args): ...")
    examples = tfx.components.CsvExampleGen("s3://bucket/data")
    tuner = Tuner(examples.outputs["examples"], module_file=str(tmp_path / "code/model.py"))
    before = dict(tuner.exec_properties)
    assert compiled([examples, tuner]).read_text() == compiled([examples, tuner]).read_text()
    assert tuner.exec_properties == before


def refused_pipelines():
    examples = tfx.components.CsvExampleGen("s3://bucket/data")
    model = tfx.dsl.Importer("s3://bucket/model", standard_artifacts.Model)
    latest = tfx.dsl.Resolver(
        strategy_class=tfx.dsl.experimental.LatestArtifactStrategy, examples=examples.outputs["examples"]
    )
    yield "has no Resolvers", [examples, latest], {}
    yield "only minio://, s3:// and gs:// roots", [writer()], {"root": "/mnt/root"}
    yield "Give its input 'ledgers' an Importer", [Read(ledgers=tfx.dsl.Channel(type=Ledger))], {}
    folder = tfx.proto.PushDestination(filesystem={"base_directory": "/serving"})
    yield "would lose /serving", [model, tfx.components.Pusher(model.outputs["result"], push_destination=folder)], {}
    on_dataflow = {"beam_pipeline_args": ["--runner", "DataflowRunner"]}
    yield "--runner DataflowRunner cannot see it", [tfx.components.CsvExampleGen("s3://bucket/data")], on_dataflow
    yield "imports only from minio://", [tfx.dsl.Importer("/data/model", Ledger)], {}
    yield "without the store's address", [tfx.dsl.Importer("minio://other/model", Ledger)], {"root": ""}
    yield "on AWS, with the keys", [tfx.dsl.Importer("s3://mlpipeline/model", Ledger)], {"root": ""}
    (late := tfx.dsl.Importer("s3://bucket/old", Ledger)).add_upstream_node(write := writer())
    yield "starts an Importer at once", [write, late], {}
    yield "gives a step one S3 endpoint", [tfx.components.CsvExampleGen("s3://bucket/data")], {"root": ""}
    gpu = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec(
        accelerator={"type": "NVIDIA_L4", "count": 1}
    )
    yield "such as 'nvidia.com/gpu'", [writer().with_platform_config(gpu)], {}
    examples = tfx.components.CsvExampleGen("minio://mlpipeline/data")
    vertex = Vertex(project="p", region="us-central1", image="image")
    yield (
        "inside its cluster",
        [examples, Tuner(examples.outputs["examples"], tuner_fn="a.b", backend=vertex)],
        {"root": ""},
    )
    twins = [writer(rows=Parameter("n", int, 1)).with_id("a"), writer(rows=Parameter("n", int, 2)).with_id("b")]
    yield "Two RuntimeParameters have one name", twins, {}
    yield "Move large ones to a file", [writer(text=random.Random(0).randbytes(70_000).hex())], {}
    write = writer()
    with ForEach(write.outputs["ledger"]) as each:
        looped = Read(ledgers=each)
    yield "has no ForEach", [write, looped], {}
    yield "must be 'SECRET/KEY'", [writer()], {"runner": {"secret_env": {"KEY": "hunter2"}}}


def test_what_the_server_cannot_do_is_refused(compiled, tmp_path):
    for words, steps, options in refused_pipelines():
        with pytest.raises(ConfigError, match=words):
            compiled(steps, **options)
        assert not (tmp_path / "pipeline.yaml").exists()
