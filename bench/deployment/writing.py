"""Writing an export, after checking that it opens again as the same model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from bench.deployment.bundle import (
    CONFIG,
    KEY,
    WEIGHTS,
    About,
    Standardising,
    agree,
    assemble,
    head_digest,
    pattern,
    pattern_features,
)
from bench.deployment.plain_timm import in_timm, timm_config
from bench.errors import BenchError, some
from bench.evaluation.classifier import not_finite, stored_as
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method
from bench.outputs import Outputs
from bench.progress import note
from bench.transforms.preprocess import Preprocess

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


@torch.no_grad()
def write_bundle(
    outputs: Outputs,
    folder: Path,
    about: About,
    encoder: Encoder,
    head: nn.Linear | None,
    method: type[Method],
    paths: Mapping[str, object],
) -> None:
    tiles, dtype = pattern(about.tile_size), DTYPES[about.dtype]
    config: dict[str, Any] = {}
    exact: dict[str, Tensor] = {}
    if found := in_timm(encoder, head, tiles):
        (recipe, network), preprocess = found, encoder.preprocess
        assert isinstance(preprocess, Preprocess)
        config, state = timm_config(recipe, network, preprocess, about.classes), network.state_dict()
        arguments = {key: config["pretrained_cfg"][key] for key in ("mean", "std")}
        arguments |= {key: getattr(preprocess, key) for key in ("size", "margins", "mode")}
        about = about.model_copy(update={"preprocess": Standardising(**arguments)})
    else:
        state = encoder.state_dict() | (head.state_dict(prefix="classifier.") if head else {})
        exact = encoder.preprocess.state_dict(prefix="preprocess.")
    config[KEY] = about.model_dump(mode="json")

    if not agree(pattern_features(assemble(config, state, method, paths)), encoder(tiles).flatten()):
        raise BenchError(
            f"{about.method} does not build the same encoder again from its state_dict. Mend that."
        )
    stored = stored_as(state, dtype) | stored_as(exact, torch.float32)
    if overflowing := not_finite(stored):
        raise BenchError(f"{some(overflowing)} would overflow in {about.dtype}. Export it with --dtype fp32.")
    reloaded = assemble(config, stored, method, paths)
    config[KEY] |= {
        "head_digest": head_digest(reloaded.head),
        "pattern_features": pattern_features(reloaded).tolist(),
    }
    with outputs.writing(folder / WEIGHTS) as temporary:
        temporary.write_bytes(save(stored, metadata={"format": "pt"}))
        outputs.write(folder / CONFIG, json.dumps(config, indent=1) + "\n")
    if not found:
        needs = "".join(f", and --set {key}=PATH" for key in paths)
        note(f"The network is not plain timm. To open it, bench needs the method {about.method}{needs}.")
