"""Several ranks on one machine."""

import os
import socket
import subprocess
import sys


def torchrun(ranks, *script):
    """Runs a script on several CPU ranks that meet on loopback, and returns what it printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, *meeting, *map(str, script)],
        env={**os.environ, **settings, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def leave():
    """Ends a rank together with the others.

    It skips Python's shutdown, in which one of gloo's threads now and then aborts the process.
    """
    distributed = sys.modules["torch.distributed"]
    distributed.barrier()
    distributed.destroy_process_group()
    os._exit(0)
