"""Takes out costs that no test is about. For pytest's process, and for those of `isolated`."""

import gc
from contextlib import suppress

from tensorboard.compat.tensorflow_stub import pywrap_tensorflow


def use_a_quick_checksum():
    """Gives TensorBoard's Python code a CRC in C, for its own loop over each byte.

    That CRC is not tallyboard's either. A TensorBoard that runs as a server keeps its own.
    """
    with suppress(ImportError):  # The environments with older libraries do without.
        from crc32c import crc32c

        pywrap_tensorflow.crc32c = crc32c


def spare_the_collector():
    """Keeps the objects of the libraries that are loaded by now out of every later collection."""
    gc.freeze()
