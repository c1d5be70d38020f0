"""A signal handler is known by what it is, whatever its parameters are called."""

import signal
import sys
import weakref

import numpy as np
import pytest

from tallyboard._log.spooling.waiting import is_handling_a_signal


def test_names_of_parameters_make_no_handler():
    def fit(design, dataframe):
        return is_handling_a_signal()

    assert not fit(None, None)
    assert not fit(int(signal.SIGTERM), None)
    assert not fit("a tracer also gets frames", sys._getframe())


def with_odd_names(a, b):
    restore_and_ask()


def with_any_arguments(*arguments):
    restore_and_ask()


def without_its_arguments(signum, frame):
    del signum, frame
    answers.append(is_handling_a_signal())


def restore_and_ask():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    answers.append(is_handling_a_signal())


answers = []


@pytest.mark.parametrize("handler", [with_odd_names, with_any_arguments, without_its_arguments])
def test_a_handler_is_one_under_any_names(handler):
    answers.clear()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert answers == [True]


def test_asking_keeps_no_variable_of_the_training_loop_alive():
    def train(model, batches):
        activations = np.ones(1)
        reference = weakref.ref(activations)
        is_handling_a_signal()
        del activations
        return reference()

    assert train(None, None) is None
