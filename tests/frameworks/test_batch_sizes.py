"""The size of a batch, for the ways in which torch's loaders collate samples."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tallyboard.integrations._batch_size import size_from_loader

RAGGED = [(torch.zeros(3, 4 + n, 4), {"boxes": torch.zeros(n, 4)}) for n in range(21)]
EVEN = [(torch.zeros(3, 4, 4), torch.zeros(3, 8, 8)) for _ in range(21)]
LISTING = {
    "images": lambda samples: tuple(image for image, _ in samples),
    "images and targets": lambda samples: tuple(zip(*samples, strict=True)),
    "samples": list,
    "dicts": lambda samples: [{"image": image} for image, _ in samples],
    "a dict": lambda samples: {"images": [image for image, _ in samples]},
    "sequences": lambda samples: [image.flatten() for image, _ in samples],
}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def sizes(loader):
    return [size_from_loader(batch, loader, index) for index, batch in enumerate(loader)]


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("data", [RAGGED, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("collate", LISTING.values(), ids=LISTING)
def test_samples_that_are_listed(collate, data, size):
    expected = [len(batch) for batch in torch.arange(21).split(size)]
    assert sizes(DataLoader(data, size, collate_fn=collate)) == expected


@pytest.mark.parametrize("collate", LISTING.values(), ids=LISTING)
def test_a_size_that_the_loader_does_not_tell_is_not_guessed(collate):
    assert sizes(DataLoader(Stream(RAGGED), 8, collate_fn=collate)) == [8, 8, None]
    assert sizes(DataLoader(RAGGED, batch_sampler=[range(8)], collate_fn=collate)) == [None]


@pytest.mark.parametrize("collate", [default_collate, lambda samples: default_collate(samples)])
def test_samples_that_are_stacked(collate):
    assert sizes(DataLoader(EVEN[:5], 2, collate_fn=collate)) == [2, 2, 1]
    assert sizes(DataLoader(Stream(EVEN), 8, collate_fn=collate)) == [8, 8, 5]
    assert sizes(DataLoader(EVEN, batch_sampler=[range(7)], collate_fn=collate)) == [7]
    assert sizes(DataLoader([collate(EVEN)], batch_size=None)) == [21]


def test_a_collate_function_that_drops_samples():
    loader = DataLoader(EVEN, 8, collate_fn=lambda samples: default_collate(samples[1:]))
    assert sizes(loader) == [7, 7, 4]


def test_several_stacked_views_of_three_samples():
    views = [([torch.zeros(4, 4), torch.zeros(4, 4)], 0)] * 4
    assert sizes(DataLoader(views, 3)) == [3, 1]
