import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfx_flock import cli, cluster
from tfx_flock.errors import ClusterError

CASES = json.loads((Path(__file__).parent.parent / "data/clusters.json").read_text())["cases"]
PAIR = {"master": ["m:1"], "worker": ["w:1"]}
WORKER = {"type": "worker", "index": 0}


def tfx_flock(*words, **env):
    return subprocess.run(["tfx-flock", *words], env={**os.environ, **env}, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_cases(case, monkeypatch, capsys):
    for name, value in case["env"].items():
        monkeypatch.setenv(name, value if isinstance(value, str) else json.dumps(value))
    status, output = cli.main(["cluster"]), capsys.readouterr()
    if "expect" in case:
        assert (status, json.loads(output.out)) == (0, case["expect"])
    else:
        assert (status, output.out) == (1, "")
        assert all(word in output.err for word in case["error"])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"cluster": PAIR}, 'no "task"'),
        ({"task": WORKER}, 'no "cluster"'),
        ({"clusters": PAIR}, "clusters"),
        ({"cluster": PAIR, "task": {"type": "worker"}}, "index None"),
        ({"cluster": PAIR, "task": {"type": "worker", "index": -1}}, "-1"),
        ({"cluster": PAIR, "task": {"type": "worker", "index": True}}, "True"),
        ({"cluster": PAIR, "task": {"type": "ps", "index": 0}}, "has 0 of that role"),
        ({"cluster": PAIR, "task": {"type": "evaluator", "index": 1}}, "evaluator 1"),
        ({"cluster": {"chief": ["a:1", "b:1"]}, "task": {"type": "chief"}}, "at most one chief"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": WORKER}, "a:1 twice"),
        ({"cluster": {"worker": ["a:1"]}, "task": {"type": "chief"}}, "has 0 of that role"),
        ({"cluster": {"worker": {"1": "a:1"}}, "task": WORKER}, "enableDynamicWorker"),
        ({"cluster": {"worker": ["a:70000"]}, "task": WORKER}, "65535"),
        ({"cluster": {"ps": ["a:1"]}, "task": {"type": "ps", "index": 0}}, "no chief and no worker"),
        ([], "JSON object"),
        ('{"cluster": {"worker": ["a:1"], "worker": ["b:1"]}}', "repeats"),
    ],
)
def test_ambiguity_is_an_error(spec, words):
    with pytest.raises(ClusterError, match=r"^TF_CONFIG") as error:
        cluster.current({"TF_CONFIG": spec if isinstance(spec, str) else json.dumps(spec)})
    assert words in str(error.value)


def test_a_tf_config_without_a_cluster_does_not_hide_cluster_spec():
    env = {
        "TF_CONFIG": '{"environment": "cloud"}',
        "CLUSTER_SPEC": json.dumps({"cluster": PAIR, "task": WORKER}),
    }
    assert cluster.current(env).name == "worker-0"


@given(
    chief=st.sampled_from([None, "chief", "master", "workerpool0"]),
    workers=st.integers(0, 4),
    servers=st.integers(0, 2),
    evaluator=st.sampled_from([None, "inside", "outside"]),
    data=st.data(),
)
def test_every_replica_derives_the_same_cluster_with_one_chief(chief, workers, servers, evaluator, data):
    spellings = (
        [chief, "workerpool1", "workerpool2", "workerpool3"]
        if chief == "workerpool0"
        else [chief, "worker", "ps", "evaluator"]
    )
    counts = [int(bool(chief)), workers or int(not chief), servers, int(bool(evaluator))]
    roles = {
        name: [f"{name}-{i}:2222" for i in range(count)] for name, count in zip(spellings, counts, strict=True) if count
    }
    listed = [name for name in roles if name != spellings[3] or evaluator == "inside"]
    views = {}
    for name, hosts in roles.items():
        for index, host in enumerate(hosts):
            spec = {
                "cluster": {key: roles[key] for key in data.draw(st.permutations(listed))},
                "task": {"type": name, "index": index},
            }
            views[host] = cluster.current({data.draw(st.sampled_from(cluster.VARIABLES)): json.dumps(spec)})

    assert len({json.dumps(view.addresses) for view in views.values()}) == 1
    assert sum(view.is_chief for view in views.values()) == 1
    assert len({view.name for view in views.values()}) == len(views)
    for host, view in views.items():
        assert view.role == "evaluator" or view.addresses[view.role][view.index] == host
        assert cluster.current({"TF_CONFIG": view.tf_config()}) == view


def test_the_last_worker_can_become_the_evaluator():
    specs = [{"cluster": {"worker": ["a:1", "b:1", "c:1"]}, "task": {"type": "worker", "index": i}} for i in range(3)]
    views = [cluster.current({"TF_CONFIG": json.dumps(spec)}).with_evaluator() for spec in specs]
    assert [view.name for view in views] == ["chief", "worker-0", "evaluator"]
    assert all(view.addresses == {"chief": ("a:1",), "worker": ("b:1",)} for view in views)


def test_exec_passes_the_normalised_config_the_arguments_and_the_status():
    script = 'echo "$TF_CONFIG"; echo "$1"; exit 7'
    done = tfx_flock(
        "exec",
        "--",
        "sh",
        "-c",
        script,
        "sh",
        "--a b;c",
        CLUSTER_SPEC=json.dumps({"cluster": PAIR, "task": WORKER}),
    )
    config, argument = done.stdout.splitlines()
    assert json.loads(config) == {"cluster": {"chief": ["m:1"], "worker": ["w:1"]}, "task": WORKER}
    assert (argument, done.returncode) == ("--a b;c", 7)


def test_exec_unsets_an_empty_config_and_names_a_missing_program():
    assert tfx_flock("exec", "--", "sh", "-c", 'echo "${TF_CONFIG-unset}"', TF_CONFIG="").stdout == "unset\n"
    missing = tfx_flock("exec", "--", "no-such-program")
    assert (missing.returncode, "no-such-program" in missing.stderr) == (127, True)


def test_the_package_its_settings_and_the_command_load_nothing_heavy():
    code = (
        "import sys, tfx_flock, tfx_flock.cli; tfx_flock.cli.main(['cluster']); tfx_flock.Search(); tfx_flock.training;"
        "print(sorted({'tensorflow', 'tfx', 'grpc', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout.endswith(
        "[]\n"
    )
