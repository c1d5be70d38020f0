"""Trains a small numpy network on two spirals and logs it. Usage: demo.py [log directory]."""

import subprocess
import sys
import time
from pathlib import Path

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


def forward(weights: dict[str, Array], points: Array) -> tuple[Array, Array]:
    hidden = np.tanh(points @ weights["hidden/weight"] + weights["hidden/bias"])
    return hidden, hidden @ weights["output/weight"]


def loss(logits: Array, labels: Array) -> float:
    return float(np.mean(np.logaddexp(0, logits) - labels * logits))


def train(writer: SummaryWriter) -> float:
    random = np.random.default_rng(0)
    weights = {
        "hidden/weight": random.normal(0, 1, (2, HIDDEN)),
        "hidden/bias": random.normal(0, 1, HIDDEN),
        "output/weight": random.normal(0, 0.01, (HIDDEN, 1)),
    }
    held_points, held_labels = spirals(random, 1024)
    for step in range(STEPS):
        points, labels = spirals(random, 256)
        hidden, logits = forward(weights, points)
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
        writer.add_scalar("loss", loss(logits, labels), step)
        writer.add_scalar("accuracy", accuracy, step)
        if step % 12 == 0:
            writer.add_scalar("val_loss", loss(forward(weights, held_points)[1], held_labels), step)
            writer.add_histogram("activations/logits", logits, step)
            writer.add_histograms({f"weights/{n}": w for n, w in weights.items()}, step)
            writer.add_histograms({f"gradients/{n}": g for n, g in gradients.items()}, step)
    return accuracy


if __name__ == "__main__":
    log_dir = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/demo-%Y%m%d-%H%M%S")
    with SummaryWriter(log_dir) as writer:
        print(f"Trained for {STEPS} steps to an accuracy of {train(writer):.0%}. To see the run:")
    print(f"\n    {sys.prefix}/bin/tensorboard --logdir {log_dir}\n", flush=True)
    report = Path(log_dir, "report.html").resolve()
    status = subprocess.call([sys.executable, "-m", "tallyboard", "report", log_dir, report])
    if status == 0:
        print(f"Or open the report in a browser:\n\n    {report}\n")
    sys.exit(status)
