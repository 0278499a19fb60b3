"""Imported by the fork server alone."""

import os

from tfx_flock import replica

os.environ["TFX_FLOCK_KERAS"] = "keras"
replica.preload()
