"""Keeps AutoGraph's conversions of tf_keras's own source on disk, for all the processes of all tests.

Each process that trains with tf_keras would otherwise spend 20 s on the same conversions. The code that runs is
AutoGraph's own output, and the functions of test modules are converted afresh each time.
"""

import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path

import tensorflow as tf
import tf_keras
from tensorflow.python.autograph.impl import api
from tensorflow.python.autograph.pyct import origin_info, transpiler

FOLDER = Path.home() / ".cache/tfx-flock-tests/autograph"
_LIBRARY = os.path.dirname(tf_keras.__file__)


def install():
    FOLDER.mkdir(parents=True, exist_ok=True)
    api._TRANSPILER.transform_function = _transform


def _transform(function, context):
    converter, code, options = api._TRANSPILER, function.__code__, context.options
    if not code.co_filename.startswith(_LIBRARY) or converter._cache.has(function, options):
        return api.PyToTF.transform_function(converter, function, context)
    flags = (*options.as_tuple()[:3], sorted(map(str, options.optional_features)))
    key = (
        sys.version,
        tf.__version__,
        tf_keras.__version__,
        code.co_filename,
        code.co_firstlineno,
        code.co_code,
        flags,
    )
    file = FOLDER / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
    is_known = file.exists()
    if is_known:
        converter._cache[function][options] = _load(file, code)
    result = api.PyToTF.transform_function(converter, function, context)
    if not is_known:
        _store(file, converter._cache[function][options])
    return result


def _store(file, factory):
    lines = [(place.lineno, *origin) for place, origin in factory.source_map.items()]
    _write(file.with_suffix(".py"), Path(factory.module.__file__).read_text())
    _write(file, json.dumps([factory._name, lines]))


def _write(file, text):
    partial = file.with_name(f"{file.name}.{os.getpid()}")
    partial.write_text(text)
    partial.replace(file)


def _load(file, code):
    name, lines = json.loads(file.read_text())
    spec = importlib.util.spec_from_file_location(f"__autograph_generated_file{file.stem}", file.with_suffix(".py"))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    factory = transpiler._PythonFnFactory(name, code.co_freevars, api._TRANSPILER.get_extra_locals())
    (outer,) = (value for key, value in vars(module).items() if key.startswith("outer_factory"))
    factory._unbound_factory, factory.module = outer(), module
    factory.source_map = {
        origin_info.LineLocation(module.__file__, line): origin_info.OriginInfo(origin_info.Location(*place), *rest)
        for line, place, *rest in lines
    }
    return factory
