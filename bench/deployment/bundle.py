"""The folder that `bench export` writes: `model.safetensors` and `config.json`, laid out as timm has them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from bench.cache import digest
from bench.errors import BenchError, some, unknown
from bench.evaluation.classifier import linear_head, not_finite, stored_as
from bench.evaluation.pooling import SlideClassifier, slide_classifier
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method, Setup
from bench.interfaces.network import Standardising, TimmRecipe
from bench.interfaces.settings import Readout, Settings
from bench.outputs import Outputs
from bench.progress import note
from bench.readout import joined, read_out
from bench.registry import METHODS
from bench.storage import Place, require_format
from bench.suites.overrides import changed, keys_of, validated
from bench.tiles.images import square
from bench.training.continued import built
from bench.transforms.normalisation import NORMALISERS, Normalisation
from bench.transforms.preprocess import Preprocess
from bench.weights.plain_timm import alike, in_timm, pattern, timm_config

FORMAT = 5
"""Models of version 1 were trained on whole images, squashed to a square. Version 3 added the readout, and
version 4 more of timm's arguments, the encoder of `--init`, and what the weights were trained on. Version 5
added classifiers of slides, and the tiles that a classifier was fitted on."""
CONFIG, WEIGHTS, POOLING = FILES = "config.json", "model.safetensors", "pooling.safetensors"
KEY = "gcmae_bench"
TOLERATED_DRIFT = 0.01
DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


class Scale(Settings):
    """Of the images that it was trained on, before they were resized."""

    size: int | None = None
    """The median short side."""
    mpp: float | None = None
    size_range: tuple[int, int] | None = None


class About(Settings):
    format: int = FORMAT
    dtype: Literal["fp32", "fp16"]
    method: str
    settings: dict[str, Any]
    """The method's, without any path."""
    setup: Setup
    tile_size: int
    """An image's central square is first resized to this, bilinearly."""
    stain: Normalisation | None
    preprocess: Standardising | None
    """Set if the network is plain timm. Otherwise the method builds the encoder with its preprocessing."""
    readout: Readout | None = None
    """Set if the network is plain timm, and the features join more than its own output."""
    classes: tuple[str, ...]
    """Empty for an encoder."""
    slide_classes: tuple[str, ...] = ()
    """Of a classifier of slides, which lies beside the encoder in a file of its own."""
    scale: Scale
    synthetic: bool
    origin: dict[str, Any]
    """As in the provenance of its record, with the classifier's test scores."""
    trained_on: tuple[str, ...] = ()
    """The data that the encoder has seen, in order."""
    licence: str | None = None
    """Of outside weights in it."""
    pattern_features: tuple[float, ...] = ()
    """Of `pattern()`. They show whether today's code still builds the model that was exported."""
    head_digest: str = ""


@dataclass(frozen=True, eq=False)
class Model:
    """An exported encoder or classifier, in fp32."""

    about: About
    encoder: Encoder
    head: nn.Linear | None
    folder: Path | None = None
    """Where it was loaded from."""
    pooling: SlideClassifier | None = None

    def tile(self, image: Image.Image) -> Tensor:
        """(3, S, S), as a tile store would hold the image."""
        side = self.about.tile_size
        if self.about.format == 1:
            resized = image.resize((side, side), Image.Resampling.BILINEAR)
        else:
            resized = square(image, side)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)

    @torch.no_grad()
    def features(self, tiles: Tensor) -> Tensor:
        """Of a batch of `tile`s, on the device of the encoder."""
        if self.about.stain:
            tiles = NORMALISERS[self.about.stain](tiles).tiles
        features: Tensor = self.encoder(tiles)
        return features


def load_model(
    folder: Place,
    *,
    method: Place | type[Method] | None = None,
    settings: Mapping[str, object] | None = None,
) -> Model:
    """Opens what `export_model` wrote.

    A network that is not plain timm is built by its method. Give `method` if that is in a file, which is
    never run on the folder's word, and `settings` for paths that it needs, such as `method.folder`.
    """
    path = Path(folder).expanduser()
    path = path.parent if path.name in (CONFIG, WEIGHTS) else path
    if not ((path / CONFIG).is_file() and (path / WEIGHTS).is_file()):
        raise BenchError(f"{path} lacks {CONFIG} or {WEIGHTS}. Give the --out folder of `bench export`.")
    try:
        config = json.loads((path / CONFIG).read_bytes())
        require_format(path, config[KEY]["format"], FORMAT)
        model = assemble(config, load_file(path / WEIGHTS), method, settings or {})
        if model.about.slide_classes:
            model = replace(model, pooling=slide_classifier(load_file(path / POOLING)))
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError, FileNotFoundError) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise BenchError(
            f"{path} is damaged, or not from `bench export` ({cause}). Export it again."
        ) from error
    same = alike(pattern_features(model), torch.tensor(model.about.pattern_features), TOLERATED_DRIFT)
    if not same or head_digest(model.head or model.pooling) != model.about.head_digest:
        raise BenchError(
            f"{path} no longer gives the features that it gave when exported: its files, or the code of "
            f"{model.about.method}, have changed. Export it again, or go back to that code."
        )
    return replace(model, folder=path.resolve())


@torch.no_grad()
def pattern_features(model: Model) -> Tensor:
    features: Tensor = model.encoder(pattern(model.about.tile_size))
    return features.flatten()


def head_digest(head: nn.Module | None) -> str:
    return digest([tensor.tolist() for tensor in head.state_dict().values()]) if head else ""


def assemble(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    method: Place | type[Method] | None,
    settings: Mapping[str, object],
) -> Model:
    about, state = About.model_validate(config[KEY]), dict(tensors)
    filled: nn.Module
    with torch.random.fork_rng(devices=[]):
        if about.preprocess:
            recipe = TimmRecipe(architecture=config["architecture"], model_args=config["model_args"])
            filled, place = recipe.build(), config["pretrained_cfg"]["classifier"]
            network = joined(filled, about.readout) if about.readout else filled
            encoder = Encoder(network, Preprocess(**about.preprocess.model_dump()))
        else:
            encoder = filled = _by_method(about, method, settings)
            place = "classifier"
    head = linear_head(state.pop(f"{place}.weight"), state.pop(f"{place}.bias")) if about.classes else None
    filled.load_state_dict(state)
    return Model(about, encoder.eval(), head)


def _by_method(about: About, given: Place | type[Method] | None, settings: Mapping[str, object]) -> Encoder:
    name = about.method
    if given is None and (name.endswith(".py") or (":" not in name and name not in METHODS.installed)):
        raise BenchError(f"The model was made by the method {name}. Give its file with --method FILE.")
    method = METHODS.get(name if given is None else given if isinstance(given, type) else os.fspath(given))
    if method.name != name:
        raise BenchError(f"The model was made by the method {name}, not {method.name}. Give that one's file.")
    known = [f"method.{key}" for key in keys_of(method.Config)]
    for key in settings.keys() - known:
        raise unknown("--set key", key, known)
    config = validated(method.Config, about.settings, "in the export")
    for key in sorted(about.settings):
        if isinstance(getattr(config, key), Path):  # it could name a file of code
            raise BenchError(
                f"The export sets {key} to a path, which `bench export` never does. Export it again."
            )
    changes = {key.removeprefix("method."): value for key, value in settings.items()}
    return read_out(built(method, changed(config, changes, "method."), about.setup).encoder(), about.setup)


@torch.no_grad()
def write_bundle(
    outputs: Outputs,
    folder: Path,
    model: Model,
    method: type[Method],
    paths: Mapping[str, object],
    metadata: Mapping[str, str],
) -> None:
    """After checking that it opens again as the same model."""
    about, encoder, head = model.about, model.encoder, model.head
    tiles, dtype = pattern(about.tile_size), DTYPES[about.dtype]
    config: dict[str, Any] = {}
    exact: dict[str, Tensor] = {}
    if found := in_timm(encoder, head, tiles):
        config, state = timm_config(found.recipe, found.network, found.preprocess, about.classes), found.state
        about = about.model_copy(update={"preprocess": found.preprocess, "readout": found.readout})
    elif method.member_path:
        raise BenchError(
            f"{about.method} is not plain timm, so a new export would still need that path. "
            "Export from the method that made it."
        )
    else:
        state = encoder.state_dict() | (head.state_dict(prefix="classifier.") if head else {})
        exact = encoder.preprocess.state_dict(prefix="preprocess.")
    config[KEY] = about.model_dump(mode="json")

    rebuilt = pattern_features(assemble(config, state, method, paths))
    if not alike(rebuilt, encoder(tiles).flatten(), TOLERATED_DRIFT):
        raise BenchError(
            f"{about.method} does not build the same encoder again from its state_dict. Mend that."
        )
    stored = stored_as(state, dtype) | stored_as(exact, torch.float32)
    if overflowing := not_finite(stored):
        raise BenchError(f"{some(overflowing)} would overflow in {about.dtype}. Export it with --dtype fp32.")
    reloaded = assemble(config, stored, method, paths)
    config[KEY] |= {
        "head_digest": head_digest(reloaded.head or model.pooling),
        "pattern_features": pattern_features(reloaded).tolist(),
    }
    with outputs.writing(folder / WEIGHTS) as temporary:
        temporary.write_bytes(save(stored, metadata={"format": "pt"} | dict(metadata)))
        if model.pooling:
            outputs.write(folder / POOLING, save(stored_as(model.pooling.state_dict(), torch.float32)))
        outputs.write(folder / CONFIG, json.dumps(config, indent=1) + "\n")
    if not found:
        needs = "".join(f", and --set {key}=PATH" for key in paths)
        note(f"The network is not plain timm. To open it, bench needs the method {about.method}{needs}.")
    elif found.readout:
        note(_in_plain_timm(found.readout, is_classifier=head is not None))


def _in_plain_timm(readout: Readout, *, is_classifier: bool) -> str:
    if readout.vit == "cls+mean":
        parts, own, setting = "the class token and the mean patch token", "the class token", "vit=cls"
    else:
        parts, own, setting = f"the last {readout.resnet_stages} stages", "the last stage", "resnet_stages=1"
    if not is_classifier:
        return (
            f"The features join {parts}. In plain timm, calling the model gives only {own}; "
            "docs/export.md has the lines that give them all."
        )
    return (
        f"The head reads {parts}, so plain timm refuses it with a size mismatch. Load it with num_classes=0 "
        f"and apply the head as docs/export.md shows. For a classifier that timm runs in one piece, export "
        f"with --set readout.{setting}."
    )
