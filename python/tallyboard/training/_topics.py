"""The topics that a Monitor can log. An interval makes some due, and `skip` turns them off."""

from typing import TypeAlias

Topics: TypeAlias = frozenset[str]

NOTHING: Topics = frozenset()
SUMMARIES = frozenset(
    {"metrics", "learning_rates", "batch_size", "speed", "memory"}
    | {"weight_statistics", "gradient_norms", "update_ratios", "scaler"}
)
DISTRIBUTIONS = frozenset({"weights", "gradients", "activations", "overview"})
IMAGES = frozenset({"images"})
FINGERPRINTS = frozenset({"fingerprints"})
# These need a copy of the weights. The second measures update ratios for the overview alone.
RATIOS = frozenset({"update_ratios", "overview_ratios"})
OF_WEIGHTS = frozenset({"weights", "weight_statistics"})
# These are measured during the optimizer's step.
OF_UPDATES = RATIOS | {"learning_rates", "gradients", "gradient_norms"}
# One rank of a sharded model can log these without the others.
LOCAL = IMAGES | {"metrics", "batch_size", "speed", "memory", "scaler", "activations", "overview"}
