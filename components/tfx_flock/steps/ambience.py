"""Process-wide settings that user code would inherit from the runner under stock TFX, carried to replicas."""

from __future__ import annotations

import importlib
import logging
import sys
from typing import Any

from absl import flags
from absl import logging as absl_logging

from tfx_flock.compat.patching import wrap

_KERASES = ("keras", "tf_keras")


def capture() -> dict[str, Any]:
    loggers = dict(logging.root.manager.loggerDict).items()
    return {
        "log_levels": {
            name: found.level for name, found in loggers if isinstance(found, logging.Logger) and found.level
        },
        "root_log_level": logging.root.level,
        "absl_verbosity": absl_logging.get_verbosity(),
        "keras": {name: _keras_settings(sys.modules[name]) for name in _KERASES if name in sys.modules},
        "flags": _flags() if flags.FLAGS.is_parsed() else None,
    }


def restore(ambience: dict[str, Any]) -> None:
    if ambience["flags"] is not None:
        _restore_flags(ambience["flags"])
    absl_logging.set_verbosity(ambience["absl_verbosity"])
    for name, level in ambience["log_levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.root.setLevel(ambience["root_log_level"])
    # The runner's handlers stay behind. One on the root would make the user's `basicConfig` do nothing.
    if logging.lastResort:
        logging.lastResort.setLevel(logging.NOTSET)
    for name, settings in ambience["keras"].items():
        library = importlib.import_module(name)
        if settings != _keras_settings(library):
            library.backend.set_floatx(settings["floatx"])
            library.backend.set_epsilon(settings["epsilon"])
            library.backend.set_image_data_format(settings["image_data_format"])
            library.mixed_precision.set_global_policy(settings["policy"])


def _keras_settings(library: Any) -> dict[str, Any]:
    return {
        "policy": library.mixed_precision.global_policy().name,
        "floatx": library.backend.floatx(),
        "epsilon": library.backend.epsilon(),
        "image_data_format": library.backend.image_data_format(),
    }


def _flags() -> dict[str, Any]:
    """Each flag that was set, and each that the runner's script defines, since no replica runs that script."""
    own = {flag.name for flag in flags.FLAGS.get_flags_for_module(sys.argv[0])}
    carried = {}
    for name in flags.FLAGS:
        flag = flags.FLAGS[name]
        if name == flag.name and (name in own or not flag.using_default_value):
            is_plain = _is_json(flag.value)
            # Such as an enum's member, which only the flag's own parser can make again.
            carried[name] = {"value": flag.value if is_plain else None, "text": None if is_plain else flag.serialize()}
    return carried


def _is_json(value: object) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in (str, int, float, bool, type(None))


def _restore_flags(carried: dict[str, Any]) -> None:
    def set_value(flag: Any) -> None:
        if flag.name in carried and flag.using_default_value:
            if (text := carried[flag.name]["text"]) is None:
                flag.value = carried[flag.name]["value"]
            for argument in (text or "").splitlines():
                flag.parse(argument.partition("=")[2])

    def define(original: Any, values: Any, name: str, flag: Any) -> None:
        if values is flags.FLAGS and name in stand_ins:
            stand_ins.remove(name)
            delattr(values, name)
        original(values, name, flag)
        if values is flags.FLAGS:
            set_value(flag)

    for name in list(flags.FLAGS):
        set_value(flags.FLAGS[name])
    stand_ins = {name for name, found in carried.items() if name not in flags.FLAGS and found["text"] is None}
    for name in stand_ins:
        flags.DEFINE_string(name, None, "The runner's.")
        set_value(flags.FLAGS[name])
    wrap(flags.FlagValues, "__setitem__", define)  # User modules define theirs as they are imported.
    flags.FLAGS.mark_as_parsed()
