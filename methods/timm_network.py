"""A network of timm, built as a description says and filled with every tensor of a file."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

import timm
from timm.layers import SwiGLUPacked
from timm.models import SwinTransformer, swin_transformer
from torch import Tensor, nn

from bench import BenchError
from bench.errors import some
from bench.weights.checkpoints import Mismatch, load_strictly

SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}


def timm_network(
    about: Mapping[str, Any], tensors: Mapping[str, Tensor], known_args: Mapping[str, Any]
) -> Any:
    """`about` is laid out as timm's config.json. Only a classifier and a mask token may go unused."""
    architecture, written = about["architecture"], about.get("pretrained_cfg", about)
    if not timm.is_model(architecture):
        raise BenchError(f"timm has no architecture {architecture}. Upgrade timm.")
    options = {key: about[key] for key in ("global_pool",) if key in about}
    options |= {**known_args, **(about.get("model_args") or {})}
    # timm builds the position embeddings for this size.
    overlay = {"input_size": tuple(written["input_size"])} if written.get("input_size") else {}
    options |= {"num_classes": 0, "pretrained": False, "checkpoint_path": None}

    def build(more: Mapping[str, Any]) -> Any:
        try:
            network: Any = timm.create_model(
                architecture, pretrained_cfg_overlay=overlay, **{**more, **options}
            )
        except (TypeError, AssertionError) as error:
            raise Mismatch({"timm refuses its arguments:": [str(error)]}) from error
        heads = written.get("classifier") or network.pretrained_cfg.get("classifier") or ()
        unused = ("mask_token", *(f"{head}." for head in ([heads] if isinstance(heads, str) else heads)))
        if isinstance(network, SwinTransformer):  # older versions of timm numbered its stages otherwise
            load_strictly(
                network, swin_transformer.checkpoint_filter_fn(dict(tensors), network), unused=unused
            )
        else:
            load_strictly(network, tensors, unused=unused)
        return network

    try:
        return build({})
    except Mismatch:
        if not (more := _unwritten_options(tensors)):
            raise
    return build(more)


def _unwritten_options(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Some ViTs leave layer scale and gated MLPs to their model cards. The tensors tell."""
    options: dict[str, Any] = {"init_values": 1.0} if "blocks.0.ls1.gamma" in tensors else {}
    first, second = (tensors.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if first is not None and second is not None and first.shape[0] == 2 * second.shape[1]:
        options |= SWIGLU
    return options


def at_its_trained_size(architecture: str, tensors: Mapping[str, Tensor]) -> Any:
    """The architecture's usual one, or else the one that a ViT's position embeddings are for."""
    try:
        return timm_network({"architecture": architecture}, tensors, {})
    except Mismatch:
        positions, kernel = tensors.get("pos_embed"), tensors.get("patch_embed.proj.weight")
        if positions is None or kernel is None or positions.ndim != 3:
            raise
    size = isqrt(positions.shape[1]) * kernel.shape[-1]  # a class token and registers add less than a row
    return timm_network(
        {"architecture": architecture, "input_size": (3, size, size)}, tensors, {"img_size": size}
    )


def prefix_of(architecture: str, tensors: Mapping[str, Tensor], start: str | None, setting: str) -> str:
    """What a trainer has put before the names of the network's tensors, such as `backbone.`."""
    names = list(timm.create_model(architecture, num_classes=0).state_dict())
    candidates = {name.removesuffix(names[0]) for name in tensors if f".{name}".endswith(f".{names[0]}")}
    if start is not None:
        exact = f"{start.removesuffix('.')}." if start else ""
        chosen = {exact} & candidates or {one for one in candidates if f".{exact}" in f".{one}"}
        if not chosen:
            raise BenchError(
                f"The file has no {architecture} under {start}. Choose one of {some(sorted(candidates))}"
            )
        candidates = chosen
    found = {prefix: sum(prefix + name in tensors for name in names) for prefix in candidates}
    best = sorted(prefix for prefix, count in found.items() if count == max(found.values()))
    if len(best) > 1:
        raise BenchError(
            f"The file holds several networks, under {some(map(repr, best))}. "
            f"Choose one, as in --set {setting}={best[-1]}"
        )
    return best[0] if best else ""
