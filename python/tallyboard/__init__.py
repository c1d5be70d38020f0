"""A fast, crash-safe replacement for the TensorBoard writers of torch and tensorboardX."""

from tallyboard import _native
from tallyboard._histogram import Histogram, histc, histogram
from tallyboard._install import install, uninstall
from tallyboard._native import TallyboardWarning
from tallyboard.writer import FileWriter, RecordWriter, SummaryWriter

__all__ = [
    "FileWriter",
    "Histogram",
    "RecordWriter",
    "SummaryWriter",
    "TallyboardWarning",
    "histc",
    "histogram",
    "install",
    "uninstall",
]
__version__ = _native.VERSION
