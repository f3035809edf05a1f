"""Any pretrained model of timm, frozen."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg

from bench import BenchError, Setup, register
from bench.transforms.preprocess import Preprocess
from bench.weights.checkpoints import read_tensors
from bench.weights.hub import WEIGHTS, fetch

from .frozen import Frozen


@register("timm:NAME")
class TimmModel(Frozen):
    """Any pretrained model of timm, frozen, with its own preprocessing: timm:resnet18.a1_in1k."""

    outside_data = "outside data"

    def __init__(self, config: Frozen.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        [file] = self.downloads(config)
        source = {"state_dict": read_tensors(file), "custom_load": False}
        try:  # with its classifier, since timm loads laxly when asked to leave that out
            network: Any = timm.create_model(self.argument(), pretrained=True, pretrained_cfg_overlay=source)
        except RuntimeError as error:
            raise BenchError(f"{file} does not fit {self.name}: {str(error)[:300]}") from error
        network.reset_classifier(0)
        self.preprocess = preprocess_for(network.pretrained_cfg)
        network.pretrained_cfg.pop("state_dict", None)
        self.network = network

    @classmethod
    def downloads(cls, config: Frozen.Config) -> Sequence[Path]:
        about = _describe(cls.argument())
        names = [about.hf_hub_filename] if about.hf_hub_filename else WEIGHTS
        return [fetch(str(about.hf_hub_id), *names, folder=config.folder)]


def _describe(name: str) -> PretrainedCfg:
    known = timm.list_pretrained()
    if name in known or any(model.startswith(f"{name}.") for model in known):
        about = timm.get_pretrained_cfg(name)
        if about and about.hf_hub_id:
            return about
    nearest = get_close_matches(name.lower(), known, n=1)
    raise BenchError(
        f"timm has no weights named '{name}' on the Hugging Face hub."
        + (f" Did you mean timm:{nearest[0]}?" if nearest else "")
        + " `timm.list_pretrained()` has its names. For a repository, use hf:OWNER/NAME."
    )


def preprocess_for(about: Mapping[str, Any]) -> Preprocess:
    """timm's evaluation transform, from a model's `pretrained_cfg`."""
    size = about["input_size"][-1]
    spare = max(0, int(size / (about.get("crop_pct") or 0.875)) - size)
    margins = round(spare / 2), spare - round(spare / 2)
    mode = "bilinear" if about.get("interpolation") == "bilinear" else "bicubic"
    return Preprocess(size, about["mean"], about["std"], margins=margins, mode=mode)
