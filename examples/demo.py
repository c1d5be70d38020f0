"""Trains a small numpy network on two spirals and logs it. Usage: demo.py [log directory]."""

import sys
import time

import numpy as np
from numpy.typing import NDArray

from tallyboard import SummaryWriter

STEPS = 600
HIDDEN = 128
LEARNING_RATE = 0.5

Array = NDArray[np.float64]


def spirals(random: np.random.Generator, size: int) -> tuple[Array, Array]:
    labels = random.integers(2, size=(size, 1)).astype(float)
    radius = random.uniform(0.1, 1, size=(size, 1))
    angle = 6 * radius + np.pi * labels + random.normal(0, 0.2, size=(size, 1))
    return 2 * radius * np.hstack([np.cos(angle), np.sin(angle)]), labels


def train(writer: SummaryWriter) -> float:
    random = np.random.default_rng(0)
    weights = {
        "hidden/weight": random.normal(0, 1, (2, HIDDEN)),
        "hidden/bias": random.normal(0, 1, HIDDEN),
        "output/weight": random.normal(0, 0.01, (HIDDEN, 1)),
    }
    for step in range(STEPS):
        points, labels = spirals(random, 256)
        hidden = np.tanh(points @ weights["hidden/weight"] + weights["hidden/bias"])
        logits = hidden @ weights["output/weight"]
        error = (1 / (1 + np.exp(-logits)) - labels) / len(labels)
        hidden_error = error @ weights["output/weight"].T * (1 - hidden**2)
        gradients = {
            "hidden/weight": points.T @ hidden_error,
            "hidden/bias": hidden_error.sum(axis=0),
            "output/weight": hidden.T @ error,
        }
        for name, gradient in gradients.items():
            weights[name] -= LEARNING_RATE * gradient

        accuracy = float(np.mean((logits > 0) == labels))
        writer.add_scalar("loss", np.mean(np.logaddexp(0, logits) - labels * logits), step)
        writer.add_scalar("accuracy", accuracy, step)
        if step % 12 == 0:
            writer.add_histogram("activations/logits", logits, step)
            writer.add_histograms({f"weights/{n}": w for n, w in weights.items()}, step)
            writer.add_histograms({f"gradients/{n}": g for n, g in gradients.items()}, step)
    return accuracy


if __name__ == "__main__":
    log_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/demo-%Y%m%d-%H%M%S")
    with SummaryWriter(log_dir) as writer:
        print(f"Trained for {STEPS} steps to an accuracy of {train(writer):.0%}. To see the run:")
    print(f"\n    {sys.prefix}/bin/tensorboard --logdir {log_dir}\n")
