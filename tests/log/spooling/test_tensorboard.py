"""A live TensorBoard follows a run on a real S3 server, which is stopped and restarted."""

import shutil

import pytest

from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._log.spooling import series

from support.events import event_files
from support.server import tensorboard, wait_for
from support.stores import BUCKET, Moto, SeaweedFS, download, running

needs_weed = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not on PATH")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Moto, pytest.param(SeaweedFS, marks=needs_weed)])
def test_every_point_is_served(kind, tmp_path, monkeypatch, eager, spools):
    # Small enough for the run to span several objects.
    monkeypatch.setattr(series, "LARGEST_OBJECT", 1500)
    url, logged = f"s3://{BUCKET}/live", []

    def log(writer, count):
        for step in range(len(logged), len(logged) + count):
            writer.add_scalar("x", step / 2, step)
            writer.add_scalars("m", {"a": step / 2}, step)
            writer.flush()
            logged.append((step, step / 2))

    def assert_served(board):
        assert wait_for(lambda: board.scalars("x"), logged.__eq__) == logged
        assert wait_for(lambda: board.scalars("m", "m_a"), logged.__eq__) == logged

    with running(kind(tmp_path), monkeypatch) as server:
        writer = SummaryWriter(url)
        log(writer, 5)
        assert wait_for(lambda: event_files(download(url, tmp_path / "copy")))
        with pytest.warns(TallyboardWarning, match="will catch up") as caught:  # noqa: PT031
            server.stop()
            log(writer, 40)
            assert wait_for(lambda: list(caught))
            with pytest.raises(OSError, match=f"The data is in {spools}"):
                writer.close()
            log(writer, 5)
            server.start()
        # Only now, because TensorBoard's own loader does not outlive a refused connection.
        with tensorboard(url, load_fast=False) as board:
            assert_served(board)
            log(writer, 5)
            assert_served(board)
            writer.close()
            log(writer, 30)
            assert_served(board)
            writer.close()
            with SummaryWriter(url, purge_step=80) as resumed:
                del logged[80:]
                log(resumed, 2)
            assert_served(board)
        copied = download(url, tmp_path / "copy")
    assert len(event_files(copied)) > 2
    with tensorboard(copied, load_fast=True) as board:
        assert_served(board)
    assert not any(spools.iterdir())
