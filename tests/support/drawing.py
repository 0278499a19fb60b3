"""Seeded draws of test cases. TEST_SEED and TEST_DRAWS choose other combinations, and more of them."""

import importlib
import os
import random

import pytest

from tests.support.steps import MODULES


def count(default):
    return int(os.environ.get("TEST_DRAWS", default))


def draw(module, label, draws):
    """From the module's `CHOICES`. Each is dealt in turn from a shuffled pack, so that few draws cover them all."""
    with pytest.MonkeyPatch.context() as patcher:
        patcher.syspath_prepend(MODULES)
        choices = importlib.import_module(module).CHOICES
    chance = random.Random(f"{os.environ.get('TEST_SEED', 0)} {label}")
    packs = {name: [c for _ in range(draws) for c in chance.sample(each, len(each))] for name, each in choices.items()}
    return [{name: pack[number] for name, pack in packs.items()} for number in range(draws)]
