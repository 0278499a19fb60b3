import pytest

from tests.support.contract import BackendContract
from tfx_flock import Local, Vertex


class TestLocal(BackendContract):
    @pytest.fixture
    def settings(self):
        return Local()


class TestVertexEmulator(BackendContract):
    restarts_replicas = False

    @pytest.fixture
    def settings(self, emulator):
        return Vertex(project="demo", region="us-central1", image="example.invalid/image")
