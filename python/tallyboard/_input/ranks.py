"""This process's place among the ranks of `torch.distributed`."""

import os
import sys


def has_process_group() -> bool:
    """Whether the default process group is up."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's global rank, also before its process group exists."""
    if has_process_group():
        return int(sys.modules["torch.distributed"].get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
