"""Real prose, photographs and speech, from packages. Batches are drawn with torch's generator."""

import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
import soundfile
import torch
from torch.nn import functional

PHOTOGRAPHS = "astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field"
SAMPLE_RATE = 16_000
# From Debian's package pocketsphinx-testdata.
_SPEECH = Path("/usr/share/pocketsphinx/test/data")
_TRANSCRIPTS = "librivox/transcription", "cards/cards.transcription"


def draw(items, count):
    return [items[index] for index in torch.randperm(len(items))[:count]]


@cache
def paragraphs():
    """Those of Python's language reference, with its grammar rules and examples."""
    found = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    return sorted(each for each in found if len(each.split()) >= 6)


def crops(count, size):
    """Normalised pieces of photographs, and which photograph each is from."""
    labels = torch.randint(len(PHOTOGRAPHS), (count,))
    pieces = []
    for label in labels.tolist():
        photograph = _photograph(PHOTOGRAPHS[label])
        side = int(torch.randint(size, min(photograph.shape[2:]), ()))
        top, left = (int(torch.randint(length - side, ())) for length in photograph.shape[2:])
        piece = photograph[..., top : top + side, left : left + side]
        pieces.append(functional.interpolate(piece, size, mode="area"))
    return (torch.cat(pieces) - 0.45) / 0.225, labels


@cache
def utterances():
    """Pairs of samples and words."""
    found = []
    for transcript in (_SPEECH / name for name in _TRANSCRIPTS):
        if not transcript.exists():
            raise FileNotFoundError(f"{transcript} is missing; install pocketsphinx-testdata")
        for words, name in re.findall(r"<s> (.*?) +</s> \((.*)\)", transcript.read_text()):
            samples, _ = soundfile.read(transcript.with_name(f"{name}.wav"), dtype="float32")
            found.append((samples, words))
    return found


@cache
def _photograph(name):
    return torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
