"""Runs test code in a fresh interpreter, where it may fork, set limits and die."""

import atexit
import functools
import inspect
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

PATIENCE = 200

_MAIN = """
import importlib.util, inspect, pickle, sys, warnings
bytecode, tests, path, name, arguments = sys.argv[1:]
if sys.dont_write_bytecode:  # Compiling the imports again would be most of each test's time.
    sys.pycache_prefix, sys.dont_write_bytecode = bytecode, False
sys.path.insert(0, tests)
spec = importlib.util.spec_from_file_location("scenario", path)
module = sys.modules["scenario"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
sys.pycache_prefix, sys.dont_write_bytecode = None, True  # A limit on file size would cut it short.
warnings.simplefilter("error", sys.modules["tallyboard"].TallyboardWarning)
args, kwargs = pickle.loads(bytes.fromhex(arguments))
inspect.unwrap(getattr(module, name))(*args, **kwargs)
"""


@functools.cache
def _bytecode_directory():
    atexit.register(shutil.rmtree, path := tempfile.mkdtemp())
    return path


@contextmanager
def started(function, *args, launcher=(), **kwargs):
    """A process that calls a module-level function. It and its children end with the block."""
    command = [
        *launcher,
        sys.executable,
        "-c",
        _MAIN,
        _bytecode_directory(),
        Path(__file__).parents[1],
    ]
    command += [inspect.getfile(function), function.__name__, pickle.dumps((args, kwargs)).hex()]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    """Waits for the process to end with `status` and no traceback, and returns what it printed."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    assert "Traceback" not in errors, errors
    return output


def run(function, *args, status=0, **kwargs):
    with started(function, *args, **kwargs) as process:
        return finish(process, status)


def isolated(test):
    """Gives a test a process of its own. Its fixtures and parameters must pickle."""

    @functools.wraps(test)
    def in_a_process(**arguments):
        run(test, **arguments)

    return in_a_process


def fork(function, *args):
    """Calls `function` in a forked child that ends with no clean-up. Returns the child's id."""
    if child := os.fork():
        return child
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def join(child, status=0):
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
