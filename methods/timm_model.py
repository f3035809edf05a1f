"""Any pretrained model of timm, frozen."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg, VisionTransformer
from torch import Tensor, nn

from bench import BenchError, Setup, register
from bench.interfaces.method import Seen
from bench.readout import ClassAndMean, gives_class_token
from bench.weights.checkpoints import Mismatch, read_all_tensors, read_tensors
from bench.weights.exposure import seen_by
from bench.weights.hub import WEIGHTS, fetch

from .frozen import Family, Pooling, pool, preprocess_for
from .timm_network import at_its_trained_size, prefix_of

TRAINING_DATA = {
    "in1k": "ImageNet-1k",
    "in12k": "ImageNet-12k",
    "in21k": "ImageNet-21k",
    "in22k": "ImageNet-21k",
    "lvd142m": "LVD-142M",
}
"""By the words of timm's tags."""


class TimmFamily(Family):
    def credit(self, about: Mapping[str, Any]) -> None:
        """From the `pretrained_cfg` of timm's own weights. Only a plain tag is put into words."""
        tag, licence = about.get("tag") or "", about.get("license")
        if tag:
            recipe, *data = tag.split("_")
            is_plain = re.fullmatch(r"(a\dh?|ra\d?|tv2?|augreg|fb)", recipe) and len(data) == 1
            known = TRAINING_DATA.get(data[0] if is_plain else tag)
            self.outside_data = known or f"timm's {tag}"
        if licence:
            self.licence = "Apache-2.0" if licence == "apache-2.0" else licence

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
    """Any model of timm, frozen: timm:resnet18.a1_in1k or, with your own weights, timm:resnet18@FILE."""

    class Config(Family.Config):
        prefix: str | None = None
        """Tells the network from others in its FILE, as `teacher` does."""

    config: Config

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        [file], self.remarks = self.downloads(config), list[str]()
        if self.member_path:
            self._from_file(self.argument().partition("@")[0], file)
        else:
            self._from_hub(file)

    @classmethod
    def path_in(cls, argument: str) -> str:
        return argument.partition("@")[2]

    @classmethod
    def downloads(cls, config: Config) -> Sequence[Path]:
        if cls.member_path:
            return [cls.member_path]
        about = _describe(cls.argument())
        names = [about.hf_hub_filename] if about.hf_hub_filename else WEIGHTS
        return [fetch(str(about.hf_hub_id), *names, folder=config.folder)]

    @classmethod
    def seen(cls, config: Config) -> Sequence[Seen]:
        """The file may be an export's."""
        return seen_by(cls.member_path) if cls.member_path and cls.member_path.is_file() else ()

    def _from_hub(self, file: Path) -> None:
        source = {"state_dict": read_tensors(file), "custom_load": False}
        try:  # with its classifier, since timm loads laxly when asked to leave that out
            network: Any = timm.create_model(self.argument(), pretrained=True, pretrained_cfg_overlay=source)
        except RuntimeError as error:
            raise BenchError(f"{file} does not fit {self.name}: {str(error)[:300]}") from error
        if hasattr(network, "reset_classifier"):
            network.reset_classifier(0)
        network.pretrained_cfg.pop("state_dict", None)
        self.credit(network.pretrained_cfg)
        self.use_timm(network, stated_by_timm(network.pretrained_cfg))

    def _from_file(self, architecture: str, file: Path) -> None:
        architecture, known = architecture.lower(), [*timm.list_models(), *timm.list_pretrained()]
        if architecture not in known:
            nearest = "".join(
                f" Did you mean {name}?" for name in get_close_matches(architecture, known, n=1)
            )
            raise BenchError(f"timm has no architecture '{architecture}'.{nearest} See `timm.list_models()`.")
        saved = read_all_tensors(file)
        prefix = prefix_of(architecture, saved, self.config.prefix, f"{self.name}.prefix")
        tensors = {
            name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)
        }
        if len(tensors) < len(saved):
            self.remarks.append(f"only the tensors under {prefix.removesuffix('.')} are read")
        try:
            network = at_its_trained_size(architecture, tensors)
        except Mismatch as error:
            raise BenchError(
                f"{file} does not fit {architecture}: {error}. Name its own architecture."
            ) from error
        stated = stated_by_timm(network.pretrained_cfg)
        if not (self.config.mean and self.config.std):
            self.remarks.append(
                f"a file states no preprocessing, so it has timm's for {architecture} "
                f"(mean {stated['mean']}, std {stated['std']}); set mean and std if it was trained otherwise"
            )
        self.use_timm(network, stated)

    def notes(self) -> Sequence[str]:
        return [*super().notes(), *self.remarks]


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

    def as_timm(self) -> nn.Module | None:
        """For `--init` and for exports, which check that it gives the same features."""
        if not isinstance(self.network, VisionTransformer):
            return None
        network = copy(self.network)
        network.global_pool = "avg" if self.pooling == "mean" else "token"
        return network
