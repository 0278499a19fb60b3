"""Imported by the fork server alone."""

import importlib
import os

from tfx_flock import replica

os.environ["TFX_FLOCK_KERAS"] = "keras"
replica.preload()
importlib.import_module("tests.support.autograph_cache").install()
