"""What is looked at in each layer, and how far it must rise to be alarming."""

import math
from dataclasses import dataclass

from tallyboard.training._checks.names import DIVERGENCE


@dataclass(frozen=True, eq=False, slots=True)
class Rule:
    """A rule has a level for each tensor, which is higher when things are worse.

    The level is held against the highest that the tensor has had. It must rise by `factor` if some
    layer's weights have just jumped. Otherwise it must rise by `factor_alone`, and stay there for
    `lasting` measurements. Either way it must reach `limit`.
    """

    name: str
    title: str
    pattern: str
    factor: float
    factor_alone: float
    lasting: int = 2
    limit: float = 0


_NUMBER, _FACTOR, _SHARE = "{:.3g}", "{:.3g}x", "{:.0%}"

NOT_FINITE = Rule(DIVERGENCE, "NaN or infinite values", "{:,.0f}", math.inf, math.inf)
UPDATE = Rule("update-ratio", "update ratio", _NUMBER, 10, 10, limit=0.1)
OUTLIER = Rule("outlier-channel", "outlier channel", _FACTOR, 8, 40)
# The level of a share is 1 / (1 - share), so these limits are 80% and 98%.
DEAD = Rule("dead-units", "dead units", _SHARE, 3, 4, lasting=3, limit=5)
GROWTH = Rule("growth", "growth since the start", _FACTOR, 8, 30)
MAGNITUDE = Rule("largest-magnitude", "largest magnitude", _NUMBER, 8, 30, limit=10_000)
ZEROS = Rule("zeros", "zeros", _SHARE, 4, 10, lasting=3, limit=50)
# The level of these two is the reciprocal of a size.
SHRINKAGE = Rule("shrinkage", "shrunken weights", "RMS {:.3g}", 10, math.inf)
VANISHING = Rule("vanishing-gradient", "vanishing gradient", _NUMBER, 1e3, 1e3, 3, limit=1e6)

# Causes come before their effects: large updates make outputs grow, dead units stop gradients.
RULES = NOT_FINITE, UPDATE, OUTLIER, DEAD, GROWTH, MAGNITUDE, ZEROS, SHRINKAGE, VANISHING
ROW = {rule: index for index, rule in enumerate(RULES)}
