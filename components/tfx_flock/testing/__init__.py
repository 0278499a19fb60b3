"""Stand-ins for cloud services, for trying a pipeline's settings on one machine."""

from tfx_flock.testing.vertex import VertexEmulator

__all__ = ["VertexEmulator"]
