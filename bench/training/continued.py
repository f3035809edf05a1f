"""Pretraining that starts from a finished encoder, and what keeps it from ruining that."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from bench.backbones import backbones_of
from bench.interfaces.method import Method, Setup
from bench.interfaces.settings import Continued, Settings
from bench.training.layers import depth_below_head
from bench.training.optim import scale_rates
from bench.transforms.preprocess import Preprocess


def built(method: type[Method], config: Settings, setup: Setup) -> Method:
    """With `setup.init`, that encoder's preprocessing takes the place of the method's own."""
    model = method(config, setup)
    if setup.init:
        preprocess = Preprocess(**dict(setup.init.preprocess))
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if type(module) is Preprocess:
                model.set_submodule(name, preprocess)
    return model


class Guard:
    """Gives the backbones a small learning rate that falls with depth, and holds them while the heads settle.

    BatchNorm keeps the statistics that it came with, so that a rate of zero changes nothing.
    """

    def __init__(self, method: Method, optimiser: Optimizer, continued: Continued) -> None:
        self.optimiser, self.continued = optimiser, continued
        backbones = backbones_of(method)
        self.factors: dict[nn.Parameter, float] = {
            weight: continued.backbone_rate * continued.layer_decay**depth
            for backbone in backbones
            for weight, depth in depth_below_head(backbone).items()
        }
        self.norms = [layer for one in backbones for layer in one.modules() if isinstance(layer, _BatchNorm)]
        scale_rates(optimiser, self.factors)

    def before_forward(self, progress: float) -> None:
        """Once the schedule has set the step's learning rates."""
        for norm in self.norms:
            norm.eval()
        if progress < self.continued.heads_first:
            for group in self.optimiser.param_groups:
                if group["params"][0] in self.factors:
                    group["lr"] = 0.0
