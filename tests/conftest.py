"""Fixtures for every test, and an environment that keeps libraries off the network."""

import os

import pytest

from tallyboard import SummaryWriter, _native

os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)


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
