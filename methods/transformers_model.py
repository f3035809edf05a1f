"""Image encoders in the format of transformers, built by that library's own classes."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from bench import BenchError
from bench.errors import some
from bench.readout import ClassAndMean
from bench.transforms.preprocess import UNCHANGED
from bench.weights.checkpoints import Mismatch, load_strictly

from .frozen import Pooling, pool, preprocess_for
from .timm_layout import in_timm_layout

ADAPTER = "A model with code of its own needs an adapter: see `bench new method`."


def load_network(folder: Path, about: Mapping[str, Any], model_type: str | None) -> Any:
    """The image tower, with every weight from the files. `model_type` replaces the one in `about`."""
    from transformers import AutoConfig, AutoModel

    # transformers would quietly build its own class of that type, which may compute something else.
    if "AutoModel" in about.get("auto_map", ()) and not model_type:
        raise BenchError(f"The config.json in {folder} calls for the repository's code. {ADAPTER}")
    try:
        options: dict[str, Any] = {}
        if model_type:
            sizes = {key: about[key] for key in about.keys() - {"model_type", "architectures", "auto_map"}}
            options["config"] = AutoConfig.for_model(model_type, **sizes)
        network, report = AutoModel.from_pretrained(
            folder, trust_remote_code=False, output_loading_info=True, **options
        )
    except (ValueError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BenchError(f"transformers cannot load {folder}: {cause} {ADAPTER}") from error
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
            f"The config.json in {folder} has no place for {some(unused)}. Give the model's own. {ADAPTER}"
        )
    if report["missing_keys"]:
        network.pooler = None
    if hasattr(network.config, "mask_ratio"):
        network.config.mask_ratio = 0.0  # an MAE would go on hiding random patches
    tower = getattr(network, "vision_model", network)  # CLIP has two
    if "pixel_values" not in inspect.signature(tower.forward).parameters:
        raise BenchError(f"The model in {folder} takes no images. Choose an image encoder.")
    return tower.float()


def has_cls_token(network: Any) -> bool:
    """One that is the model's feature as it leaves the last layer."""
    named = any(name.endswith("cls_token") for name, _ in network.named_parameters())
    return named and not getattr(network.config, "use_mean_pooling", False)


def stated_by_processor(folder: Path) -> dict[str, Any]:
    """The settings that do what the model's image processor does, or none if there are no such."""
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        stated = _read(processor)
    except (ValueError, OSError, AttributeError, TypeError):
        return {}
    ramp = torch.linspace(0, 1, 2 * stated["input_size"])
    y, x = torch.meshgrid(ramp, ramp, indexing="ij")
    tile = (255 * torch.stack([x, y, (1 + (20 * x * y).sin()) / 2])).to(torch.uint8)
    picture = Image.fromarray(tile.permute(1, 2, 0).numpy())
    theirs, preprocess = processor(picture, return_tensors="pt"), preprocess_for(stated, round_down=True)
    ours, wanted = preprocess(tile[None]), theirs["pixel_values"]
    if ours.shape != wanted.shape or ((ours - wanted) * preprocess.std).abs().mean() > 2 / 255:
        return {}
    return stated


def _read(processor: Any) -> dict[str, Any]:
    def side(size: Any) -> int:
        return int(size.get("shortest_edge") or size.get("height"))

    size = resize = side(processor.size)
    if getattr(processor, "do_center_crop", False):
        size = side(processor.crop_size)
    elif getattr(processor, "crop_pct", None) and size < 384:  # as ConvNeXt's and ResNet's processors do
        resize = int(size / processor.crop_pct)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else UNCHANGED
    scale = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 9)
    return {
        "input_size": size,
        "mean": tuple(value / scale for value in mean),
        "std": tuple(value / scale for value in std),
        "crop": min(1.0, size / resize),
        "interpolation": "bilinear" if processor.resample == 2 else "bicubic",
    }


class TransformersTokens(nn.Module):
    """`own` pooling is the model's pooled output, or else the mean of its last layer."""

    def __init__(self, network: Any, pooling: Pooling, input_size: int) -> None:
        super().__init__()
        self.network, self.pooling, self.has_cls_token = network, pooling, has_cls_token(network)
        self.input_size, self.options = input_size, {}
        is_resized = getattr(network.config, "image_size", input_size) != input_size
        if is_resized and "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        patch = getattr(network.config, "patch_size", None)
        self.patches = (input_size // patch) ** 2 if isinstance(patch, int) else None

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(pixel_values=images, **self.options)
        last: Tensor = output.last_hidden_state
        tokens = last.flatten(2).mT if last.ndim == 4 else last
        if self.pooling == "own":
            pooled: Tensor | None = getattr(output, "pooler_output", None)
            return tokens.mean(dim=1) if pooled is None else pooled.flatten(1)
        # The class token and any registers come first.
        patches = tokens[:, -self.patches :] if self.patches else tokens[:, int(self.has_cls_token) :]
        return pool(tokens[:, 0] if self.has_cls_token else None, patches, self.pooling)

    @torch.no_grad()
    def as_timm(self) -> nn.Module | None:
        """For `--init` and for exports, which check that it gives the same features."""
        config, tensors = self.network.config, in_timm_layout(self.network.state_dict())
        if config.model_type == "resnet":
            widths = tuple(len(tensors[f"layer{n + 1}.0.conv1.weight"]) for n in range(len(config.depths)))
            architecture = "resnet50" if config.layer_type == "bottleneck" else "resnet18"
            sizes: dict[str, Any] = {"layers": config.depths, "channels": widths}
        elif {"cls_token", "pos_embed", "blocks.0.mlp.fc1.weight"} <= tensors.keys():
            is_gated = getattr(config, "use_swiglu_ffn", False)
            architecture = "vit_giant_patch14_dinov2" if is_gated else "vit_base_patch16_224"
            sizes = self._vit_sizes(tensors)
        else:
            return None
        try:
            network = timm.create_model(architecture, num_classes=0, **sizes)
            load_strictly(network, tensors, unused=("embeddings.mask_token", "pooler."))
        except (Mismatch, IndexError, ValueError):
            return None
        return ClassAndMean(network) if self.pooling == "cls+mean" else network

    def _vit_sizes(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """It also brings the position embeddings to the input size, by the model's own interpolation."""
        config, size, embeddings = self.network.config, self.input_size, self.network.embeddings
        if tensors["pos_embed"].shape[1] != (tokens := 1 + (size // config.patch_size) ** 2):
            like = torch.zeros(1, tokens, config.hidden_size)
            tensors["pos_embed"] = embeddings.interpolate_pos_encoding(like, size, size)
        sizes = {
            "img_size": size,
            "patch_size": config.patch_size,
            "embed_dim": config.hidden_size,
            "depth": config.num_hidden_layers,
            "num_heads": config.num_attention_heads,
            "mlp_ratio": (len(tensors["blocks.0.mlp.fc1.weight"]) + 0.5) / config.hidden_size,
            "qkv_bias": "blocks.0.attn.qkv.bias" in tensors,
            "init_values": float("blocks.0.ls1.gamma" in tensors),
        }
        if "reg_token" in tensors:  # which have no position
            positions = tensors["pos_embed"]
            tensors |= {"cls_token": tensors["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}
            sizes |= {"reg_tokens": tensors["reg_token"].shape[1], "no_embed_class": True}
        if self.pooling == "mean":
            sizes |= {"global_pool": "avg", "fc_norm": False}
        return sizes
