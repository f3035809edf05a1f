"""Any pretrained model of timm, frozen."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn

from bench import BenchError, Setup, register
from bench.readout import ClassAndMean, gives_class_token
from bench.weights.checkpoints import read_tensors
from bench.weights.hub import WEIGHTS, fetch

from .frozen import Family, Pooling, pool, preprocess_for


class TimmFamily(Family):
    def use_timm(self, network: Any, stated: Mapping[str, Any], why_unknown: str = "") -> None:
        """Sets up a network that has its weights and no classifier."""
        own_pooling = getattr(network, "global_pool", None)
        is_pooling_unset = self.config.pooling is None
        if own_pooling == "token":
            stated = {"pooling": "cls", **stated}
        used = self.complete(stated, why_unknown)
        size, pooling = used["input_size"], used["pooling"]
        if pooling == "own" and own_pooling == "":
            raise BenchError(
                f"{self.name} gives all its tokens, and its files do not say how to pool them. "
                f"Look it up on the model's page and add --set {self.name}.pooling=cls, mean or cls+mean."
            )
        embedding = getattr(network, "patch_embed", None)
        built_for = getattr(embedding, "img_size", None) or network.pretrained_cfg["input_size"]
        if built_for[-1] != size and hasattr(network, "set_input_size"):
            network.set_input_size(img_size=(size, size))  # resamples the position embeddings
        self.network, self.preprocess = network, preprocess_for(used)
        if size != stated.get("input_size"):
            patch = getattr(embedding, "patch_size", None)
            self.require_fit(patch[0] if isinstance(patch, tuple) else patch)
        # timm also says "token" of a model that averages two tokens, or projects one.
        is_extended = is_pooling_unset and (pooling, own_pooling) == ("cls+mean", "token")
        if is_extended and not gives_class_token(network.eval(), torch.ones(1, 3, size, size)):
            self.config = self.config.model_copy(update={"pooling": "own"})
        elif pooling != "own" and (pooling, own_pooling) != ("cls", "token"):
            is_joined = is_extended or (pooling == "cls+mean" and _has_cls_token(network))
            self.network = ClassAndMean(network) if is_joined else TimmTokens(network, pooling)
            self.require_fit(None)


@register("timm:NAME")
class TimmModel(TimmFamily):
    """Any pretrained model of timm, frozen, with its own preprocessing: timm:resnet18.a1_in1k."""

    def __init__(self, config: Family.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        [file] = self.downloads(config)
        source = {"state_dict": read_tensors(file), "custom_load": False}
        try:  # with its classifier, since timm loads laxly when asked to leave that out
            network: Any = timm.create_model(self.argument(), pretrained=True, pretrained_cfg_overlay=source)
        except RuntimeError as error:
            raise BenchError(f"{file} does not fit {self.name}: {str(error)[:300]}") from error
        if hasattr(network, "reset_classifier"):
            network.reset_classifier(0)
        network.pretrained_cfg.pop("state_dict", None)
        self.use_timm(network, stated_by_timm(network.pretrained_cfg))

    @classmethod
    def downloads(cls, config: Family.Config) -> Sequence[Path]:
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


def stated_by_timm(about: Mapping[str, Any]) -> dict[str, Any]:
    """timm's evaluation transform, as far as a `pretrained_cfg` gives it."""
    stated: dict[str, Any] = {key: tuple(about[key]) for key in ("mean", "std") if about.get(key)}
    if about.get("input_size"):
        stated |= {"input_size": about["input_size"][-1], "crop": min(1.0, about.get("crop_pct") or 0.875)}
        stated["interpolation"] = "bilinear" if about.get("interpolation") == "bilinear" else "bicubic"
    return stated


def _has_cls_token(network: nn.Module) -> bool:
    return getattr(network, "cls_token", None) is not None


class TimmTokens(nn.Module):
    def __init__(self, network: Any, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.network.forward_features(images)
        if tokens.ndim == 4:
            channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            return pool(None, (tokens if channels_last else tokens.movedim(1, 3)).flatten(1, 2), self.pooling)
        has_cls_token = _has_cls_token(self.network)
        first_patch = getattr(self.network, "num_prefix_tokens", int(has_cls_token))
        return pool(tokens[:, 0] if has_cls_token else None, tokens[:, first_patch:], self.pooling)
