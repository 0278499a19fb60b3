import socket

from tfx_flock.processes import resources


def column(shares, name):
    return [share.get(name) for share in shares]


def test_cores_and_gpus_are_divided():
    shares = resources.divide(3, 16, list("012345"), {})
    assert column(shares, "TF_NUM_INTRAOP_THREADS") == ["6", "5", "5"]
    assert column(shares, "CUDA_VISIBLE_DEVICES") == ["0,1", "2,3", "4,5"]
    assert column(shares, "TF_FORCE_GPU_ALLOW_GROWTH") == [None] * 3


def test_workers_that_share_a_gpu_do_not_each_take_all_its_memory():
    shares = resources.divide(3, 2, ["4", "7"], {"OMP_NUM_THREADS": "9"})
    assert column(shares, "CUDA_VISIBLE_DEVICES") == ["4", "7", "4"]
    assert column(shares, "TF_FORCE_GPU_ALLOW_GROWTH") == ["true"] * 3
    assert column(shares, "OMP_NUM_THREADS") == [None] * 3, "the user's own setting stands"


def test_only_visible_gpus_count(monkeypatch):
    for visible, expected in {"2, 3": ["2", "3"], "": [], "-1": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert resources.gpu_ids() == expected


def test_held_ports_are_distinct_and_can_be_served_on():
    ports = resources.Ports()
    taken = [ports.take() for _ in range(200)]
    with socket.create_server(("127.0.0.1", taken[0])) as server:
        assert server.getsockname()[1] == taken[0]
    ports.close()
    assert len(set(taken)) == 200
