import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

ROOT = Path(__file__).parent.parent
os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", PIP_NO_INDEX="1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection():
    gc.disable()  # Collections during the imports find nothing, and take a third of their time.


def pytest_collection_finish():
    if "tensorflow" in sys.modules:
        from tests.support import autograph_cache

        autograph_cache.install()
    # Keras collects garbage for each model, and each collection would walk all that the imports made.
    gc.freeze()
    gc.enable()


@pytest.fixture
def warm(monkeypatch):
    """Replicas fork from a process that has already imported TFX, which saves ten seconds a job."""
    from tests.support import warm

    warm.use(monkeypatch)


@pytest.fixture
def emulator():
    from tfx_flock.testing import VertexEmulator

    with VertexEmulator() as running:
        yield running


@pytest.fixture
def step(tmp_path, warm):
    from tests.support.steps import Steps

    return Steps(tmp_path)


@pytest.fixture
def mended():
    """keras-tuner as the coordinator and the workers see it."""
    from tfx_flock.compat import hyperparameters

    with hyperparameters.mended():
        yield


@pytest.fixture
def patches():
    """What it has said is in its `said`."""
    from tfx_flock.compat.table import Patches

    said = []
    with Patches(said.append) as made:
        made.said = said
        yield made


@pytest.fixture
def unseeded_afterwards():
    yield
    sys.modules["tensorflow"].random.set_seed(None)
