"""A fast, crash-safe replacement for the TensorBoard writers of torch and tensorboardX."""

from tallyboard import _native
from tallyboard._histogram import Histogram, histc, histogram
from tallyboard._native import TallyboardWarning
from tallyboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "Histogram", "SummaryWriter", "TallyboardWarning", "histc", "histogram"]
__version__ = _native.VERSION
