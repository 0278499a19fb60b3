"""Process-wide settings that user code would inherit from the runner under stock TFX, carried to replicas."""

from __future__ import annotations

import logging
from collections.abc import Callable

from absl import flags
from absl import logging as absl_logging

from tfx_flock.compat import table
from tfx_flock.compat.patching import Patch, wrapping
from tfx_flock.frameworks.keras import settings
from tfx_flock.storage.invocation import FlagValue, InheritedSettings


def capture() -> InheritedSettings:
    loggers = dict(logging.root.manager.loggerDict).items()
    return InheritedSettings(
        log_levels={name: found.level for name, found in loggers if isinstance(found, logging.Logger) and found.level},
        root_log_level=logging.root.level,
        absl_verbosity=absl_logging.get_verbosity(),
        keras=settings.capture(),
        flags=_flags() if flags.FLAGS.is_parsed() else None,
    )


def restore(inherited: InheritedSettings, patches: table.Patches) -> None:
    if inherited.flags is not None:
        patches.install(table.FLAGS, inherited.flags)
    absl_logging.set_verbosity(inherited.absl_verbosity)
    for name, level in inherited.log_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.setLevel(inherited.root_log_level)
    # The runner's handlers stay behind. One on the root would make the user's `basicConfig` do nothing.
    if logging.lastResort:
        logging.lastResort.setLevel(logging.NOTSET)
    settings.restore(inherited.keras)


def _flags() -> dict[str, FlagValue]:
    """Also those that were not set: the runner may have changed a default, or be the only one to define a flag."""
    carried = {}
    for name in flags.FLAGS:
        flag = flags.FLAGS[name]
        if name == flag.name and (_is_json(flag.value) or not flag.using_default_value):
            # An enum's member, say, can be made again only by the flag's own parser.
            carried[name] = FlagValue(flag.value) if _is_json(flag.value) else FlagValue(text=flag.serialize())
    return carried


def _is_json(value: object) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in (str, int, float, bool, type(None))


def carrying_flags(_patches: table.Patches, carried: dict[str, FlagValue]) -> Patch:
    def set_value(flag: flags.Flag) -> None:
        if flag.name in carried and flag.using_default_value:
            if (text := carried[flag.name].text) is None and flag.value != carried[flag.name].value:
                flag.value = carried[flag.name].value
            for argument in (text or "").splitlines():
                flag.parse(argument.partition("=")[2])

    def define(original: Callable[..., None], values: flags.FlagValues, name: str, flag: flags.Flag) -> None:
        if values is flags.FLAGS and name in stand_ins:
            stand_ins.remove(name)
            delattr(values, name)
        original(values, name, flag)
        if values is flags.FLAGS:
            set_value(flag)

    for name in list(flags.FLAGS):
        set_value(flags.FLAGS[name])
    stand_ins = {name for name, found in carried.items() if name not in flags.FLAGS and found.text is None}
    for name in stand_ins:
        flags.DEFINE_string(name, None, "The runner's.")
        set_value(flags.FLAGS[name])
    flags.FLAGS.mark_as_parsed()
    return wrapping(flags.FlagValues, "__setitem__", define)  # User modules define theirs as they are imported.
