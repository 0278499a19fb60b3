"""`tfx-flock rehearse`."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from tfx_flock.cli.arguments import json_or_file
from tfx_flock.errors import ConfigError

_EXAMPLE = """an object, such as '{"epochs": 3}'"""
_INPUTS = ("schema", "transform_graph", "base_model", "hyperparameters")


def register(add: Callable[..., ArgumentParser]) -> None:
    parser = add("rehearse", help="run a module's tuner_fn and run_fn for a few batches, and keep nothing")
    parser.add_argument("module_file")
    parser.add_argument("--examples", metavar="PATH", help="a folder of splits, or one file")
    for name in _INPUTS:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="PATH")
    parser.add_argument("--train-steps", type=int, default=0, metavar="N", help="the num_steps of train_args")
    parser.add_argument("--eval-steps", type=int, default=0, metavar="N", help="the num_steps of eval_args")
    parser.add_argument("--custom-config", metavar="JSON", help="an object, or a file that holds one")
    parser.add_argument("--keep-best", action="store_true", help="keep the trial's weights, for load_best_model")
    parser.add_argument("--no-check-data", action="store_true", help="for examples that are not TFRecords")
    parser.add_argument("--timeout", type=float, default=300.0, metavar="SECONDS", help="default: %(default)g")
    parser.set_defaults(run=_rehearse)


def _rehearse(arguments: Namespace) -> int:
    from tfx_flock.settings.base import parse_object

    if not arguments.module_file.endswith(".py"):
        raise ConfigError(f"{arguments.module_file!r} must be the path of a module file, which ends in .py.")
    text = arguments.custom_config and json_or_file("--custom-config", arguments.custom_config, _EXAMPLE)
    config = parse_object(text, "--custom-config", f"Give {_EXAMPLE}.") if text else None
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    from tfx_flock.direct.calls import rehearse
    from tfx_flock.settings.work import Search

    rehearse(
        arguments.module_file,
        examples=arguments.examples,
        **{name: getattr(arguments, name) for name in _INPUTS},
        train_args={"num_steps": arguments.train_steps},
        eval_args={"num_steps": arguments.eval_steps},
        custom_config=config,
        search=Search(keep_best=1 if arguments.keep_best else None),
        check_data=not arguments.no_check_data,
        timeout=arguments.timeout,
    )
    return 0
