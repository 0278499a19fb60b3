"""The process-wide settings of each Keras that has been imported."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping

from tfx_flock.storage.invocation import KerasSettings


def capture() -> dict[str, KerasSettings]:
    found = {}
    for name in {"keras", "tf_keras"} & sys.modules.keys():
        backend, policy = sys.modules[name].backend, sys.modules[name].mixed_precision.global_policy()
        found[name] = KerasSettings(policy.name, backend.floatx(), backend.epsilon(), backend.image_data_format())
    return found


def restore(saved: Mapping[str, KerasSettings]) -> None:
    for name, settings in saved.items():
        library = importlib.import_module(name)
        if settings != capture()[name]:
            library.backend.set_floatx(settings.floatx)
            library.backend.set_epsilon(settings.epsilon)
            library.backend.set_image_data_format(settings.image_data_format)
            library.mixed_precision.set_global_policy(settings.policy)
