"""The name of every check. Users pass these to `skip`, and logs hold them, so they never change."""

DIVERGENCE, SPIKES, STALLED_SCALER = "divergence", "spikes", "stalled-scaler"
INHERITED = "inherited"

_LAYERS = "a Monitor with a model, and two steps of its distribution_interval"

# The checks for mistakes, by what they need to see.
OF_MODELS = frozenset(
    {"hidden-parameter", "no-gradient", "never-stepped", "trained-in-eval-mode", "softmax-twice"}
    | {"frozen", "unused", "frozen-norm-drifts", "batch-repeats", "input-scale"}
)
OF_OPTIMIZERS = frozenset(
    {"optimizer-mismatch", "not-optimized", "gradients-not-cleared", "cleared-before-step"}
    | {"clipped-after-step", "clipped-while-scaled", "learning-rate-zero", "updates-lost"}
    | {"float16-epsilon", "optimizer-state-lost"}
)
OF_VALIDATION = frozenset({"validated-in-train-mode"})
OF_RANKS = frozenset({"replicas-differ", "ranks-share-data"})
MISTAKES = OF_MODELS | OF_OPTIMIZERS | OF_VALIDATION | OF_RANKS
MISTAKE_NOTES = frozenset(
    {"frozen", "unused", "frozen-norm-drifts", "batch-repeats", "input-scale"}
    | {"optimizer-state-lost"}
)

# What each check needs. `tallyboard diagnose` says so if a run has gone without the check.
NEEDS = {
    DIVERGENCE: "scalars",
    SPIKES: "a loss with five points or more",
    STALLED_SCALER: "a Monitor that is given the GradScaler",
    "update-ratio": _LAYERS,
    "outlier-channel": _LAYERS,
    "dead-units": _LAYERS,
    "growth": _LAYERS,
    "largest-magnitude": _LAYERS,
    "zeros": _LAYERS,
    "shrinkage": _LAYERS,
    "vanishing-gradient": _LAYERS,
    INHERITED: _LAYERS,
    **dict.fromkeys(sorted(OF_MODELS), "a Monitor that sees a torch model's backward passes"),
    **dict.fromkeys(sorted(OF_OPTIMIZERS), "a Monitor that sees a torch optimizer's steps"),
    **dict.fromkeys(OF_VALIDATION, "validation batches that are reported to a Monitor"),
    **dict.fromkeys(sorted(OF_RANKS), "a Monitor on several ranks of DDP or fully_shard"),
}
