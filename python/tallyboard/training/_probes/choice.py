"""Chooses the probes for a model. torch is imported only if the model is torch's."""

import sys
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard.training._probes.base import ProbeOptions, Probes
from tallyboard.training._probes.pytree import PytreeProbes


def probes_for(model: Any, optimizer: Any, options: ProbeOptions, warner: OnceWarner) -> Probes:
    """Checks the model and the optimizer. The probes have no hooks until they are attached."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(model, torch.nn.Module)
    if options.recorded_steps and not is_module:
        raise TypeError("flight_recorder needs a model that is a torch module")
    if options.fingerprints and not is_module:
        raise TypeError("fingerprint_interval needs a model that is a torch module")
    if model is None and optimizer is None:
        return Probes()
    if is_module or (torch is not None and model is None):
        from tallyboard.training._probes.torch_probes import TorchProbes

        return TorchProbes(model, optimizer, options, warner)
    if optimizer is not None:
        raise TypeError("an optimizer can be watched only if the model is a torch module")
    return PytreeProbes(model, options, warner)
