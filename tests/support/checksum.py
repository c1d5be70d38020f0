"""Most of the time of reading a log back would go to TensorBoard's checksum in pure Python."""

from contextlib import suppress

from tensorboard.compat.tensorflow_stub import pywrap_tensorflow


def use_a_quick_checksum():
    """Gives TensorBoard's code in this process a CRC in C, which is not tallyboard's either.

    A TensorBoard that runs as a server keeps its own, and so do the benchmarks.
    """
    with suppress(ImportError):  # The environments with older libraries do without.
        from crc32c import crc32c

        pywrap_tensorflow.crc32c = crc32c
