"""A global that the caller has changed is noticed, however the function gets at it, and others are not."""

import importlib
import sys

import pytest

from tfx_flock import ConfigError
from tfx_flock.direct import callers
from tfx_flock.runtime import script_globals

FILES = {
    "proj/config.py": "RATE = 1\nUNUSED = 1\nHANDED_ON = 1\n",
    "proj_lazy.py": "RATE = 1\n",
    "proj_model.py": """
import dataclasses, functools, os, time
from pathlib import Path
import proj.config

class Base: rate = 1
class Child(Base): pass
@dataclasses.dataclass
class Settings: rate: int = 1
instance, settings = Child(), Settings()
DATA = Path("data") / "small"
LISTED = DECORATED = BOUND = IN_METHOD = UNUSED = 1
DOUBLE = 2 * LISTED
STARTED, RANK, RESULTS = time.time(), int(os.environ.get("RANK", 0)), []

def listed(): return LISTED
BUILDERS = {"a": listed}
def timed(function):
    def wrapper(): return function()
    return wrapper
@timed
def decorated(): return DECORATED
def bound(x): return BOUND
partial = functools.partial(bound, 1)
class Net:
    @property
    def size(self): return IN_METHOD
def of(module): return module.HANDED_ON

def run_fn(fn_args):
    from proj_lazy import RATE
    return [proj.config.RATE, RATE, instance.rate, settings.rate, BUILDERS["a"](), decorated(), partial(), DATA, DOUBLE,
            Net().size, of(proj.config), STARTED > 0, RANK]
""",
}
CHANGES = [
    *(
        f"model.{name} = 2"
        for name in ("LISTED", "DECORATED", "BOUND", "IN_METHOD", "UNUSED", "Base.rate", "Child.rate")
    ),
    *(f"model.proj.config.{name} = 2" for name in ("RATE", "UNUSED", "HANDED_ON")),
    "model.settings.rate = model.DOUBLE = 3",
    "model.DOUBLE = 3",
    "model.DATA = model.Path('full')",
    "model.BUILDERS['a'] = lambda: 2",
    "model.RESULTS.append(1)",
    "import proj_lazy; proj_lazy.RATE = 2",
    "pass",
]


@pytest.fixture
def fresh_import(tmp_path, monkeypatch):
    def forget():
        for name in ("proj", "proj.config", "proj_lazy", "proj_model"):
            sys.modules.pop(name, None)

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: forget() or importlib.import_module("proj_model")
    forget()


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_is_refused_exactly_if_a_replica_would_get_another_result(fresh_import, change):
    exec(change, {"model": (model := fresh_import())})  # noqa: S102
    digests, wanted = callers.globals_to_compare(model.run_fn, model), model.run_fn(None)
    replica = fresh_import()
    if replica.run_fn(None) == wanted:
        script_globals.check(replica, digests)
    else:
        with pytest.raises(ConfigError, match="has another value"):
            script_globals.check(replica, digests)
