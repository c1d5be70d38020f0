"""Object stores for tests: one in memory that counts and fails on demand, and S3 on loopback."""

import logging
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
import fsspec
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from fsspec.implementations.memory import MemoryFileSystem

from support.events import read_scalars
from support.offline import DUMMY_KEYS
from support.server import wait_for

BUCKET = "bucket"


class CountingStore:
    """The objects at `counting://`, and a record of the traffic."""

    url = "counting://run"

    def __init__(self, mirror):
        self.mirror = Path(mirror)
        self.puts = []
        self.bytes_read = 0
        self.threads = set()
        # Called with an object's name before and after it is stored. They may raise or block.
        self.before_put = self.after_put = lambda name: None
        self.down = self.takes_late_files = False
        fsspec.register_implementation("counting", self._driver(), clobber=True)

    @property
    def bytes_sent(self):
        return sum(size for _, size in self.puts)

    def steps(self, tag="x", below=""):
        return [step for step, _ in read_scalars(self.mirror / below, tag)]

    def _require_up(self):
        if self.down:
            raise ConnectionError("the store is down")

    def _store(self, name, contents):
        self._require_up()
        self.before_put(name)
        path = self.mirror / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if "tfevents" in name:
            # What a live reader needs: only the last file changes, and only by growing.
            assert self.takes_late_files or path >= max(
                path.parent.glob("*tfevents*"), default=path
            )
            assert not path.exists() or contents.startswith(path.read_bytes())
        partial = self.mirror.parent / "partial"
        partial.write_bytes(contents)
        partial.replace(path)
        self.puts.append((name, len(contents)))
        self.threads.add(threading.current_thread())
        self.after_put(name)

    def _driver(store):
        class Driver(fsspec.AbstractFileSystem):
            protocol = "counting"
            cachable = False

            def ls(self, path, detail=True):
                store._require_up()
                entries = (store.mirror / Path(path).relative_to("run")).iterdir()
                return [{"name": f"{path}/{e.name}", "size": e.stat().st_size} for e in entries]

            def info(self, path):
                return {"name": path, "type": "directory"}

            def cat_file(self, path, start=None, end=None):
                store._require_up()
                contents = (store.mirror / path.removeprefix("run/")).read_bytes()[start:end]
                store.bytes_read += len(contents)
                return contents

            def pipe_file(self, path, value):
                store._store(path.removeprefix("run/"), value)

        return Driver


def download(url, target):
    """A fresh local copy of everything below a URL."""
    file_system, root = fsspec.url_to_fs(url)
    file_system.invalidate_cache()
    shutil.rmtree(target, ignore_errors=True)
    for name in file_system.find(root):
        if name.endswith("/"):  # TensorBoard's S3 client marks a directory with an empty object.
            continue
        path = Path(target, name.removeprefix(root + "/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file_system.cat_file(name))
    return Path(target)


def clear_memory_store():
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    """A server on loopback that keeps its objects and its port when it is restarted."""

    port: int

    @property
    def environment(self):
        # By name, because looking up a host takes a thread pool, and those are shut down at exit.
        endpoint = f"http://localhost:{self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "S3_ENDPOINT": endpoint,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "localhost,127.0.0.1",
        }

    def _accepts_objects(self):
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}")
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready" * 1000)
        except (BotoCoreError, ClientError):
            return False
        return True


class Moto(S3Server):
    def __init__(self, directory):
        [self.port] = free_ports(1)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        assert wait_for(self._accepts_objects)

    def stop(self):
        self._server.stop()
        # Or connections would be accepted and never answered.
        self._server._server.server_close()


class SeaweedFS(S3Server):
    def __init__(self, directory):
        self._directory = directory
        self._ports = free_ports(8)
        self.port = self._ports[0]

    def start(self):
        parts = ("s3", "master", "volume", "filer")
        flags = [f"-{part}.port{kind}" for kind in ("", ".grpc") for part in parts]
        command = ["weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [f"{flag}={port}" for flag, port in zip(flags, self._ports, strict=True)]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=32"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.preStopSeconds=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        with Path(self._directory, "output").open("a") as sink:
            self._process = subprocess.Popen(command, cwd=self._directory, stdout=sink, stderr=sink)
        assert wait_for(self._accepts_objects), Path(self._directory, "output").read_text()

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def running(server, monkeypatch):
    """Starts an S3 server, and points this process and its children at it."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def empty_s3():
    """`running`, outside pytest, with dummy keys and with an empty bucket each time."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in DUMMY_KEYS.items():
            monkeypatch.setenv(name, value)
        with running(Moto(None), monkeypatch):
            file_system = fsspec.filesystem("s3")
            file_system.rm(file_system.find(BUCKET))
            yield
