"""Fixtures for every test, and an environment that keeps libraries off the network."""

import gc
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from tallyboard import SummaryWriter, _native

from support.checksum import use_a_quick_checksum
from support.mounts import NotPermitted, mounted
from support.offline import DUMMY_KEYS

os.environ.update(
    DUMMY_KEYS,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    MLFLOW_DISABLE_TELEMETRY="true",
    # torch's idle threads would spin, on the cores that the other workers need.
    OMP_WAIT_POLICY="passive",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# A shell's background job starts with Ctrl-C ignored, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
use_a_quick_checksum()


def pytest_addoption(parser):
    parser.addoption("--without-slow", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--without-slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)


def pytest_collection_finish():
    gc.freeze()  # Spares each later collection the objects of the libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its own as leaks.


@pytest.fixture(autouse=True)
def _seeded():
    """torch seeds itself anew in each process, and a test must get the same values each time."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


@pytest.fixture
def configure():
    """Sets the kernel and the thread count for one test."""
    before = _native.runtime()
    yield _native.configure
    _native.configure(*before)


@pytest.fixture(params=_native.kernels())
def kernel(request, configure):
    """Runs the test with each kernel that this CPU has."""
    configure(request.param, 2)
    return request.param


@pytest.fixture
def mounts(tmp_path_factory):
    """Makes FUSE mounts that end with the test. Takes the arguments of `mounted`."""

    def mount(*options, **settings):
        try:
            return mounting.enter_context(
                mounted(tmp_path_factory.mktemp("fuse"), *options, **settings)
            )
        except NotPermitted as error:
            pytest.skip(f"mounting is not permitted: {error}")

    with ExitStack() as mounting:
        yield mount
