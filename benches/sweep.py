"""Looks for cliffs over sizes, dtypes, bin rules and kinds of data, and draws speed-up by size.

Usage: sweep.py [chart.svg]. Exits with 1 if it finds a cliff.
"""

import itertools
import logging
import math
import sys
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import torch

from harness.scale import TINY, scaled
from harness.writers import OURS, flush, machine, open_writer

SIZES = scaled([4**power for power in range(2, 14)] + [100_000_000], [16, 64])
# For the other sweeps: where the call's overhead decides, and where the kernel does.
FEW_SIZES = scaled([4**4, 4**8, 4**11], [64])
PEERS = ["torch", "tensorboardX"]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.float8_e4m3fn, torch.bool]
DTYPES += [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
RULES = {"default": "tensorflow", "30 bins": 30, "100,000 bins": 100_000}
RULES |= {"even edges": np.linspace(-4, 4, 101), "uneven edges": np.linspace(-2, 2, 101) ** 3}
RULES |= {name: name for name in ["auto", "doane", "fd", "rice", "scott", "sqrt", "sturges"]}
KINDS = {
    "constant": torch.ones_like,
    "half zeros": torch.relu,
    "sorted": lambda x: x.sort().values,
    "heavy-tailed": lambda x: (x / x.roll(1)).nan_to_num().clamp(-6e4, 6e4),
    "subnormal": lambda x: x * (torch.finfo(x.dtype).smallest_normal / 8),
    "partly NaN": lambda x: x.masked_fill(x > 2, math.nan),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "strided": lambda x: x.repeat_interleave(2)[::2],
    "narrow rows": lambda x: x.view(-1, 2).repeat(1, 2)[:, :2],
}

# No kind of data may cost more than this many times normal data.
DEAREST = 3
RETRIES = scaled(5, 1)

SAMPLE = torch.randn(SIZES[-1], generator=torch.Generator().manual_seed(0))
cliffs = []


def normal(size, dtype=torch.float32):
    values = SAMPLE[:size]
    if dtype is torch.bool:
        return values > 0
    if not dtype.is_floating_point:
        values = 30 * (values if dtype.is_signed else values.abs()).clamp(-4, 4)
    return values.to(dtype)


def seconds(writer_name, values, bins="tensorflow"):
    """The best time of a call, through flush; infinite if the writer refuses the values."""
    calls = max(1, min(20, 2**18 // values.numel()))
    rounds = 7 if writer_name == OURS else 3 if values.numel() < 2**22 else 1
    calls, rounds, best = scaled(calls, 1), scaled(rounds, 1), math.inf
    with open_writer(writer_name) as writer:
        for _ in range(rounds):
            start = time.perf_counter()
            try:
                for step in range(calls):
                    writer.add_histogram("x", values, step, bins)
            except (TypeError, ValueError):
                if writer_name == OURS:
                    raise
                return math.inf
            flush(writer)
            best = min(best, (time.perf_counter() - start) / calls)
    return best


def cost(values, usual, bins, first, limit):
    """Our time for `values` as a multiple of that for `usual`, which has come to `first`.

    The machine's speed varies by more than the limits allow. So a figure above the limit is taken
    again, from the best times of both in turns.
    """
    if first <= limit:
        return first
    times = [[seconds(OURS, each, bins) for each in (values, usual)] for _ in range(RETRIES)]
    best, best_usual = np.min(times, axis=0)
    return best / best_usual


def race(case, values, bins="tensorflow"):
    """Our time, and the speed-up over the faster peer. A loss is timed again, as in `cost`."""
    ours = theirs = math.inf
    for _ in range(RETRIES):
        ours = min(ours, seconds(OURS, values, bins))
        theirs = min(theirs, *(seconds(peer, values, bins) for peer in PEERS))
        if (ratio := theirs / ours) >= 1:
            break
    if ratio < 1:
        cliffs.append(f"{case}, {values.numel()} values: {1 / ratio:.2f}x slower than a peer")
    return ours, ratio


def report(title, ratios):
    """Prints the weakest and the best of the cases that a peer could log."""
    ranked = sorted((ratio, case) for case, ratio in ratios.items() if math.isfinite(ratio))
    ends = (f"{ratio:.1f}x ({case})" for ratio, case in (ranked[0], ranked[-1]))
    print(f"| {title} | {len(ratios)} | {' | '.join(ends)} |", flush=True)


def name(dtype):
    return str(dtype).removeprefix("torch.")


def sweep_sizes():
    curves, ratios = {}, {}
    for dtype, rule in [(FLOATS[0], "default"), (FLOATS[1], "default"), (FLOATS[0], "30 bins")]:
        case = f"{name(dtype)}, {rule}"
        results = [race(case, normal(size, dtype), RULES[rule]) for size in SIZES]
        curves[case] = [ratio for _, ratio in results]
        ratios |= {f"{case}, {size:,}": r for size, r in zip(SIZES, curves[case], strict=True)}
        for (few, short), (many, long) in itertools.pairwise(zip(SIZES, results, strict=True)):
            # Half again, for leaving a cache.
            limit, pair = 1.5 * many / few, (normal(many, dtype), normal(few, dtype))
            if (growth := cost(*pair, RULES[rule], long[0] / short[0], limit)) > limit:
                cliffs.append(f"{case}: {growth:.1f}x the time from {few} to {many}")
    report("Sizes", ratios)
    return curves


def sweep(title, cases):
    """`cases` maps names to a dtype and bins."""
    ratios = {
        f"{case}, {size:,}": race(case, normal(size, dtype), bins)[1]
        for (case, (dtype, bins)), size in itertools.product(cases.items(), FEW_SIZES)
    }
    report(title, ratios)


def sweep_kinds():
    ratios, costs = {}, {}
    for dtype in FLOATS:
        plain = normal(FEW_SIZES[-1], dtype)
        changed = {kind: change(plain) for kind, change in KINDS.items()}
        for (layout, arrange), rule in itertools.product(LAYOUTS.items(), ["default", "30 bins"]):
            usual, bins = arrange(plain), RULES[rule]
            usual_seconds = seconds(OURS, usual, bins)
            for kind in KINDS:
                case, values = f"{kind} {name(dtype)}, {layout}, {rule}", arrange(changed[kind])
                ours, ratios[case] = race(case, values, bins)
                costs[case] = cost(values, usual, bins, ours / usual_seconds, DEAREST)
    report("Kinds of data", ratios)
    cliffs.extend(f"{case}: {x:.1f}x normal data" for case, x in costs.items() if x > DEAREST)
    dearest = max(costs, key=costs.get)
    print(f"\nThe dearest kind costs {costs[dearest]:.1f}x normal data: {dearest}.")


def draw(curves, path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tallyboard"}
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for case, ratios in curves.items():
        axes.plot(SIZES, ratios, marker="o", markersize=4, label=case)
    axes.set(xscale="log", xlabel="values", ylabel="speed-up over the faster writer", ylim=0)
    axes.set_title("add_histogram, through flush")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # tensorboardX reports each NaN.
    print(f"{machine()}\n\n| Sweep | Cases | Weakest | Best |\n|---|---|---|---|")
    draw(sweep_sizes(), sys.argv[1] if len(sys.argv) > 1 else "speedup.svg")
    sweep("Dtypes", {name(dtype): (dtype, "tensorflow") for dtype in DTYPES})
    sweep("Bin rules", {case: (torch.float32, bins) for case, bins in RULES.items()})
    sweep_kinds()
    print("\n".join(["Cliffs:", *cliffs]) if cliffs else "No cliffs.")
    sys.exit(bool(cliffs) and not TINY)
