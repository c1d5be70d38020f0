"""What every backend promises: work is submitted, and its outcomes are taken later."""

import numpy as np
import pytest
import torch

import tallyboard
from tallyboard._histogram import bins, device
from tallyboard._histogram.value import wrap


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("given", ["tensorflow", 5])
def test_outcomes_come_in_order_and_as_the_values_were(on_device, given):
    reducer, rule, values = device.backend(on_device)(), bins.rule(given), torch.arange(9.0)
    reducer.submit({"a": (values, rule), "missing": (None, rule), "bad": (object(), rule)})
    values *= 2
    reducer.submit({"b": (values, rule), "array": (np.ones(2), rule)})
    values.zero_()
    outcomes = reducer.outcomes()
    assert list(outcomes) == ["a", "bad", "b", "array"]
    first, bad, second, array = outcomes.values()
    assert wrap(first) == tallyboard.histogram(torch.arange(9.0), given)
    assert wrap(second) == tallyboard.histogram(torch.arange(9.0) * 2, given)
    assert (type(bad), array.stats.sum) == (NotImplementedError, 2)
    assert reducer.outcomes() == {}
