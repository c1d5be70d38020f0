"""One root for models that a program calls apart, such as a GAN's two networks."""

from collections.abc import Mapping

from torch import nn

# The name of a group's only model. It is left out of the layers' names.
ONLY_MODEL = "_only_model"


class ModelGroup(nn.Module):
    """Is never called. The calls of `entry`, a model or a part of one, stand in for its own."""

    entry: nn.Module

    def __init__(self, models: Mapping[str, nn.Module], entry: nn.Module) -> None:
        super().__init__()
        self._modules.update(models)
        vars(self)["entry"] = entry  # Assigning it would make it a child.

    @property
    def training(self) -> bool:
        """Whether any of the models is in training mode."""
        return any(model.training for model in self.children())

    @training.setter
    def training(self, _mode: bool) -> None:
        pass


def entry_of(module: nn.Module) -> nn.Module:
    """The module whose calls count as this one's."""
    return module.entry if isinstance(module, ModelGroup) else module
