"""Any image encoder on the Hugging Face hub, frozen. A repository's own code is never run."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from bench import BenchError, Setup, register
from bench.errors import Unavailable, some
from bench.transforms.preprocess import UNCHANGED, Preprocess
from bench.weights.checkpoints import Mismatch, load_strictly, read_tensors
from bench.weights.hub import WEIGHTS, fetch

from .frozen import Frozen
from .timm_model import preprocess_for

SHARDED = "model.safetensors.index.json"
Pooling = Literal["own", "cls+mean"]


@register("hf:REPO")
class HubModel(Frozen):
    """Any timm or transformers encoder on the Hugging Face hub, frozen: hf:facebook/dinov2-small."""

    class Config(Frozen.Config):
        pooling: Pooling = "own"
        """`cls+mean` joins the class token and the mean patch token, as Virchow's authors do."""

    config: Config
    outside_data = "outside data"

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        description, weights, *_ = self.downloads(config)
        about = _json(description)
        if "architecture" in about:
            self.network, self.preprocess = _from_timm(about, weights, config.pooling)
        else:
            self.network, self.preprocess = _from_transformers(description.parent, config.pooling)

    @classmethod
    def downloads(cls, config: Config) -> Sequence[Path]:
        """The description, the weights, then the rest."""

        def get(*names: str) -> Path:
            return fetch(cls.argument(), *names, folder=config.folder)

        description = get("config.json")
        if "architecture" in _json(description):  # timm's key; transformers writes "architectures"
            return [description, get(*WEIGHTS)]
        if not find_spec("transformers"):
            raise Unavailable(f"{cls.name} needs the package transformers. Run `pip install transformers`.")
        preprocessor, weights = get("preprocessor_config.json"), get(WEIGHTS[0], SHARDED, WEIGHTS[1])
        shards = set(_json(weights)["weight_map"].values()) if weights.name == SHARDED else ()
        return [description, weights, preprocessor, *map(get, sorted(shards))]


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BenchError(f"{path} is damaged. Copy or download it again.") from error


def _from_timm(about: Mapping[str, Any], weights: Path, pooling: Pooling) -> tuple[nn.Module, Preprocess]:
    tensors = read_tensors(weights)
    if not timm.is_model(about["architecture"]):
        raise BenchError(f"timm has no architecture {about['architecture']}. Upgrade timm.")
    options = {key: about[key] for key in ("global_pool",) if key in about}
    options |= _unwritten_options(tensors) | about.get("model_args", {}) | {"num_classes": 0}
    network: Any = timm.create_model(about["architecture"], **options)
    own = network.pretrained_cfg | about.get("pretrained_cfg", about)
    heads = [own["classifier"]] if isinstance(own["classifier"], str) else own["classifier"]
    try:
        load_strictly(network, tensors, unused=tuple(f"{head}." for head in heads))
    except Mismatch as error:
        raise BenchError(
            f"{weights} does not fit the {about['architecture']} that its config.json describes: {error}. "
            "If its model card passes further arguments to timm, write an adapter with `bench new method`."
        ) from error
    if pooling == "own" and options.get("global_pool") != "":
        return network, preprocess_for(own)
    return TimmTokens(network, pooling), preprocess_for(own)


def _unwritten_options(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Some ViTs, UNI and Virchow among them, leave these to their model cards. The tensors tell."""
    options: dict[str, Any] = {"init_values": 1.0} if "blocks.0.ls1.gamma" in tensors else {}
    first, second = (tensors.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if first is not None and second is not None and first.shape[0] == 2 * second.shape[1]:
        options |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return options


def _from_transformers(folder: Path, pooling: Pooling) -> tuple[nn.Module, Preprocess]:
    from transformers import AutoImageProcessor, AutoModel

    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        network, report = AutoModel.from_pretrained(folder, trust_remote_code=False, output_loading_info=True)
    except (ValueError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BenchError(
            f"transformers cannot load {folder}: {cause} "
            "A model with code of its own needs an adapter: see `bench new method`."
        ) from error
    # transformers fills what is missing with random numbers. An absent pooler is only not used.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise BenchError(f"The weights in {folder} lack {some(missing)}. Give a whole model.")
    # It also drops what the description does not call for. Only a head may go.
    parts = tuple(f"{name}." for name, _ in network.named_children())
    dropped = (name.removeprefix(f"{network.base_model_prefix}.") for name in report["unexpected_keys"])
    if unused := sorted(
        name for name in dropped if name.startswith(parts) and not name.endswith("mask_token")
    ):
        raise BenchError(
            f"The config.json in {folder} has no place for {some(unused)}. Give the model's own."
        )
    if report["missing_keys"]:
        network.pooler = None
    if hasattr(network.config, "mask_ratio"):
        network.config.mask_ratio = 0.0  # an MAE would go on hiding random patches
    return TransformersTokens(network.float(), pooling), _preprocess(processor)


def _preprocess(processor: Any) -> Preprocess:
    def side(size: Any) -> int:
        return int(size.get("shortest_edge") or size.get("height"))

    size = resize = side(processor.size)
    if getattr(processor, "do_center_crop", False):
        size = side(processor.crop_size)
    elif getattr(processor, "crop_pct", None) and size < 384:  # as ConvNeXt's and ResNet's processors do
        resize = int(size / processor.crop_pct)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else UNCHANGED
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = ([value / scale for value in values] for values in (mean, std))
    spare, mode = max(0, resize - size), "bilinear" if processor.resample == 2 else "bicubic"
    return Preprocess(size, mean, std, margins=(spare // 2, spare - spare // 2), mode=mode)


def _pool(tokens: Tensor, first_patch: int, pooling: Pooling) -> Tensor:
    if tokens.ndim != 3 or not first_patch:
        raise BenchError("This model has no class token. Leave method.pooling at own.")
    return tokens[:, 0] if pooling == "own" else torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], 1)


class TimmTokens(nn.Module):
    def __init__(self, network: Any, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.network.forward_features(images)
        return _pool(tokens, getattr(self.network, "num_prefix_tokens", 0), self.pooling)


class TransformersTokens(nn.Module):
    """A ViT's class token after the last norm; else the model's pooled output, or the mean of its last."""

    def __init__(self, network: Any, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.pooling = getattr(network, "vision_model", network), pooling  # CLIP has two towers
        has_class_token = any(name.endswith("cls_token") for name, _ in self.network.named_parameters())
        config = self.network.config
        by_class_token = has_class_token and not getattr(config, "use_mean_pooling", False)
        self.first_patch = 1 + getattr(config, "num_register_tokens", 0) if by_class_token else 0

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(pixel_values=images)
        last: Tensor = output.last_hidden_state
        if self.first_patch or self.pooling != "own":
            return _pool(last, self.first_patch, self.pooling)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        return last.mean(dim=1 if last.ndim == 3 else (2, 3))
