"""Runs tests' bodies in one lasting process, since the pretend GPU must be there before torch."""

import importlib.util
import multiprocessing
import os
import pickle
import sys
import traceback
from unittest import mock

from autopar.runtime.ranks import launch
from pretend_gpu import HERE, environment

_RUNNING = []


def _serve(pipe, preloaded):
    sys.path.append(str(HERE.parent.parent))  # Pickle imports the packages above a test's module.
    launch.preload_in_ranks(preloaded)
    while task := pipe.recv():
        name, file, variables, call = task
        try:
            os.environ.update(variables)
            if name not in sys.modules:
                spec = importlib.util.spec_from_file_location(name, file)
                sys.modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[name])
            function, arguments = pickle.loads(call)
            getattr(sys.modules[name], function)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


def run(function, arguments):
    """`arguments` are pickled, so they can be data and paths, but not `monkeypatch` or `capfd`."""
    if not _RUNNING:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, launch._preloaded))
        with theirs, mock.patch.dict(os.environ, environment()):
            process.start()
        _RUNNING.extend([process, ours])
    module, pipe = sys.modules[function.__module__], _RUNNING[1]
    variables = {name: value for name, value in os.environ.items() if name.startswith("AUTOPAR_")}
    try:
        call = pickle.dumps((function.__name__, arguments))
        pipe.send((module.__name__, module.__file__, variables, call))
        failure = pipe.recv()
    except BaseException:  # It died, or the test's time is up.
        stop()
        raise
    assert failure is None, failure


def stop():
    if _RUNNING:
        _RUNNING[0].kill()
        _RUNNING[0].join()
        _RUNNING.clear()
