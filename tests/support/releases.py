"""What the stored pickles in tests/releases need in order to be made and loaded."""

import os
import pickle
import pickletools
import struct

import tallyboard

# Pickles hold absolute paths. Tests put a directory of their own in place of this one.
ROOT = "/stored"


class Prefixed(tallyboard.SummaryWriter):
    """A user's subclass, with state of its own and its own way to restore it."""

    def __init__(self, log_dir, prefix):
        super().__init__(log_dir)
        self.prefix = prefix

    def add_scalar(self, tag, *args):
        super().add_scalar(f"{self.prefix}/{tag}", *args)

    def __setstate__(self, state):
        self.__dict__.update(state)


def relocated(pickled, old, new):
    """A pickle of protocol 2 in which the paths that start with `old` start with `new`."""

    def encoded(text):
        return b"X" + struct.pack("<I", len(text.encode())) + text.encode()

    for opcode, text, _ in list(pickletools.genops(pickled)):
        if opcode.name == "BINUNICODE" and text.startswith(old):
            pickled = pickled.replace(encoded(text), encoded(new + text.removeprefix(old)))
    return pickled


def portable_pickle(stored, scratch):
    """A pickle in which `ROOT` stands for the directory `scratch`."""
    # The protocol of torch.save, and so of most checkpoints.
    pickled = relocated(pickle.dumps(stored, protocol=2), scratch, ROOT)
    # A Path is stored part by part, and an absolute part overrides those before it.
    return relocated(pickled, os.path.basename(scratch), ROOT)
