"""Stores whose drivers differ from S3's: the Hugging Face Hub, and Azure."""

from types import SimpleNamespace

import fsspec
import pytest

from tallyboard import SummaryWriter

from support.hub import hub
from support.processes import run
from support.steps import log_steps, read_steps


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    with hub(folder) as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "dummy"}
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield server


def log_to_the_hub():
    with pytest.raises(FileNotFoundError, match="the repository of hf://datasets/me/absent/run"):
        SummaryWriter("hf://datasets/me/absent/run")
    with SummaryWriter("hf://datasets/me/logs/runs/new") as writer:
        log_steps(writer, [0])
    with writer:
        log_steps(writer, [1])
    global unclosed
    log_steps(unclosed := SummaryWriter("hf://me/logs/unclosed"), [2])


def test_new_directories_on_the_hub(repository):
    run(log_to_the_hub)
    assert read_steps(repository.folder / "runs/new") == [0, 1]
    assert read_steps(repository.folder / "unclosed") == [2]
    assert all("tfevents" in path for path in repository.committed)


class HttpResponseError(Exception):
    """As Azure's, which adlfs passes on."""

    status_code = 403


class HubError(OSError):
    response = SimpleNamespace(status_code=403)


@pytest.mark.parametrize("kind", [HttpResponseError, HubError])
def test_keys_that_may_not_list_are_known_by_the_status(store, monkeypatch, kind):
    def forbid(*_, **__):
        raise kind("This request is not authorized to perform this operation.")

    driver = fsspec.get_filesystem_class("counting")
    monkeypatch.setattr(driver, "ls", forbid)
    monkeypatch.setattr(driver, "info", forbid)
    with SummaryWriter(store.url) as writer:
        log_steps(writer, [0, 1])
    assert store.steps() == [0, 1]
    monkeypatch.setattr(driver, "pipe_file", forbid)
    with pytest.raises(PermissionError, match=r"cannot write to counting://run.*not authorized"):
        SummaryWriter(store.url)
