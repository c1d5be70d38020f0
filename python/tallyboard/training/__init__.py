"""Logging for training loops: Monitor -> EventStorage -> writers -> SummaryWriter."""

from tallyboard._snapshot.finding import Finding
from tallyboard.training._monitor import Monitor
from tallyboard.training._records import Record, Writer
from tallyboard.training._storage import EventStorage, get_event_storage
from tallyboard.training._watch import watch
from tallyboard.training._writers import JsonWriter, TensorboardWriter

__all__ = [
    "EventStorage",
    "Finding",
    "JsonWriter",
    "Monitor",
    "Record",
    "TensorboardWriter",
    "Writer",
    "get_event_storage",
    "watch",
]
