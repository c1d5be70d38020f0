"""A process that has imported the usual libraries and done nothing else, to save starting Python.

It forks a child for each request. The child runs through to Python's normal exit.
"""

import gc
import importlib.util
import inspect
import os
import pickle
import sys
import warnings

import numpy.ma  # noqa: F401  numpy would load this part late, perhaps under a memory cap.
import psutil  # noqa: F401
import pytest  # noqa: F401

import tallyboard

import support.events  # noqa: F401
from support.checksum import use_a_quick_checksum


def call(path, name, args, kwargs):
    """Calls a function of the module at `path`."""
    spec = importlib.util.spec_from_file_location("scenario", path)
    module = sys.modules["scenario"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    use_a_quick_checksum()
    sys.dont_write_bytecode = True  # A limit on file size would cut it short.
    warnings.simplefilter("error", tallyboard.TallyboardWarning)
    inspect.unwrap(getattr(module, name))(*args, **kwargs)


def serve():
    """Answers each request with its child's id and then its status. Returns only in a child."""
    gc.freeze()  # Spares the children's collections the objects of the libraries.
    while sys.stdin.buffer.peek():
        environment, directory, output, errors, request = pickle.load(sys.stdin.buffer)
        if not (child := os.fork()):
            os.setsid()
            for number, path in enumerate([os.devnull, output, errors]):
                os.dup2(descriptor := os.open(path, os.O_RDWR | os.O_APPEND), number)
                os.close(descriptor)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(directory)
            return pickle.loads(request)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()
