"""`watch`: a Monitor that needs no reports."""

import os
import sys
from typing import Any

from tallyboard.training._monitor import Monitor


def watch(
    log_dir: str | os.PathLike[str], model: Any, optimizer: Any = None, **options: Any
) -> Monitor:
    """Returns a Monitor that counts steps by itself, so the loop needs no `on_batch_end`.

    A step is a step of the optimizer, or one round of several. Its `loss` is the sum of the scalars
    that `backward` was called on. Steps count from 1, or from `purge_step`. The Monitor works until
    it is closed, or until `watch` is called again for the same model or directory.

    Args:
        log_dir: A directory or URL, as for `Monitor`.
        model: A torch module, wrapped or not.
        optimizer: As for `Monitor`. None is for updates that are written by hand, and for an
            optimizer that a trainer will make.
        **options: Those of `Monitor`. By default, summaries and histograms are logged often at
            first, and more rarely as the run goes on.
    """
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise TypeError(f"watch needs a torch module as its model, not a {type(model).__name__}")
    from tallyboard.training._watching.given import WatchingMonitor

    return WatchingMonitor(log_dir, model, optimizer, options)
