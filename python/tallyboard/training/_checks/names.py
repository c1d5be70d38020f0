"""The name of every check. Users pass these to `skip`, and logs hold them, so they never change."""

DIVERGENCE, SPIKES, STALLED_SCALER = "divergence", "spikes", "stalled-scaler"
INHERITED = "inherited"

_LAYERS = "a Monitor with a model and distribution_interval"

# What each check needs. `tallyboard diagnose` says so if a run has gone without the check.
NEEDS = {
    DIVERGENCE: "scalars",
    SPIKES: "a loss among the scalars",
    STALLED_SCALER: "a Monitor that is given the GradScaler",
    "update-ratio": _LAYERS,
    "outlier-channel": _LAYERS,
    "dead-units": _LAYERS,
    "growth": _LAYERS,
    "largest-magnitude": _LAYERS,
    "zeros": _LAYERS,
    "vanishing-gradient": _LAYERS,
    INHERITED: _LAYERS,
}
