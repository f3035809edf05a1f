"""Any image encoder on the Hugging Face hub, frozen. A repository's own code is never run."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm
from timm.models import SwinTransformer, swin_transformer
from torch import Tensor

from bench import BenchError, Setup, register
from bench.errors import Unavailable
from bench.weights.checkpoints import Mismatch, load_strictly, read_tensors
from bench.weights.hub import WEIGHTS, fetch, fetch_if_present

from .frozen import Family, preprocess_for
from .known_models import OWN_PACKAGES, SWIGLU, Card, card_of
from .timm_model import TimmFamily, stated_by_timm
from .transformers_model import TransformersTokens, has_cls_token, load_network, stated_by_processor

SHARDED, PROCESSOR = "model.safetensors.index.json", "preprocessor_config.json"


@register("hf:REPO")
class HubModel(TimmFamily):
    """Any timm or transformers encoder on the Hugging Face hub, frozen: hf:facebook/dinov2-small."""

    def __init__(self, config: Family.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        description, weights, *rest = self.downloads(config)
        about, card = _json(description), card_of(self.argument())
        if "architecture" in about:
            self._from_timm(about, weights, card)
        else:
            self._from_transformers(
                about, description.parent, PROCESSOR in (file.name for file in rest), card
            )

    @classmethod
    def downloads(cls, config: Family.Config) -> Sequence[Path]:
        """The description, the weights, then the rest."""
        repository = cls.argument()
        if package := OWN_PACKAGES.get(repository.lower()):
            raise BenchError(
                f"{repository} loads only through its authors' package, {package}. "
                "Call that from an adapter: see `bench new method`."
            )

        def get(*names: str) -> Path:
            return fetch(repository, *names, folder=config.folder)

        description = get("config.json")
        if "architecture" in _json(description):  # timm's key; transformers writes "architectures"
            return [description, get(*WEIGHTS)]
        if not find_spec("transformers"):
            raise Unavailable(f"{cls.name} needs the package transformers. Run `pip install transformers`.")
        weights = get(WEIGHTS[0], SHARDED, WEIGHTS[1])
        shards = set(_json(weights)["weight_map"].values()) if weights.name == SHARDED else ()
        files, card = [description, weights, *map(get, sorted(shards))], card_of(repository)
        if card and card.interpolation:
            return files
        processor = fetch_if_present(repository, PROCESSOR, folder=config.folder)
        return [*files, processor] if processor else files

    def _from_timm(self, about: Mapping[str, Any], weights: Path, card: Card | None) -> None:
        stated = stated_by_timm(about.get("pretrained_cfg", about))
        why_unknown = "its config.json does not give it"
        if card:
            stated |= card.settings
        elif origin := _inherited_from(about, self.argument()):
            values = ", ".join(f"{key} {value}" for key, value in stated.items())
            why_unknown = f"its config.json only repeats that of other weights, timm's {origin} ({values})"
            stated = {}
        self.use_timm(_timm_network(about, weights, card.timm_args if card else {}), stated, why_unknown)

    def _from_transformers(
        self, about: Mapping[str, Any], folder: Path, has_processor: bool, card: Card | None
    ) -> None:
        network = load_network(folder, about, card.model_type if card else None)
        stated: dict[str, Any] = {}
        why_unknown = f"it has no {PROCESSOR}"
        if has_processor:
            stated = stated_by_processor(folder)
            why_unknown = (
                f"its {PROCESSOR} needs code of its own, or does more than resize, crop and normalise"
            )
        if has_cls_token(network):
            stated["pooling"] = "cls"
        used = self.complete(stated | (card.settings if card else {}), why_unknown)
        self.network = TransformersTokens(network, used["pooling"], used["input_size"])
        self.preprocess = preprocess_for(used, round_down=True)
        is_changed = used["input_size"] != stated.get("input_size")
        self.require_fit(getattr(network.config, "patch_size", None) if is_changed else None)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BenchError(f"{path} is damaged. Copy or download it again.") from error


def _inherited_from(about: Mapping[str, Any], repository: str) -> str | None:
    """The weights of timm whose preprocessing an uploaded backbone has kept, however it was trained.

    A classifier is trusted: fine-tuning in timm does use the preprocessing that it inherits.
    """
    written = about.get("pretrained_cfg", about)
    origin = f"{about['architecture']}.{written.get('tag')}"
    owner, _, name = repository.lower().partition("/")
    if owner == "timm" or name == origin.lower() or about.get("num_classes", written.get("num_classes")):
        return None
    theirs = timm.get_pretrained_cfg(origin) if origin in timm.list_pretrained() else None
    return origin if theirs and stated_by_timm(theirs.to_dict()) == stated_by_timm(written) else None


def _timm_network(about: Mapping[str, Any], weights: Path, known_args: Mapping[str, Any]) -> Any:
    architecture, written = about["architecture"], about.get("pretrained_cfg", about)
    if not timm.is_model(architecture):
        raise BenchError(f"timm has no architecture {architecture}. Upgrade timm.")
    tensors = read_tensors(weights)
    options = {key: about[key] for key in ("global_pool",) if key in about}
    options |= {**known_args, **(about.get("model_args") or {})}
    # timm builds the position embeddings for this size.
    overlay = {"input_size": tuple(written["input_size"])} if written.get("input_size") else {}
    options |= {"num_classes": 0, "pretrained": False, "checkpoint_path": None}

    def build(more: Mapping[str, Any]) -> Any:
        network: Any = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **{**more, **options})
        heads = written.get("classifier") or network.pretrained_cfg.get("classifier") or ()
        unused = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        if isinstance(network, SwinTransformer):  # older versions of timm numbered its stages otherwise
            load_strictly(network, swin_transformer.checkpoint_filter_fn(tensors, network), unused=unused)
        else:
            load_strictly(network, tensors, unused=unused)
        return network

    try:
        try:
            return build({})
        except Mismatch:
            if not (more := _unwritten_options(tensors)):
                raise
        return build(more)
    except (Mismatch, TypeError, AssertionError) as error:
        raise BenchError(
            f"{weights} does not fit the {architecture} that its config.json describes: {error}. "
            "If its model card passes further arguments to timm, write an adapter with `bench new method`."
        ) from error


def _unwritten_options(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Some ViTs leave layer scale and gated MLPs to their model cards. The tensors tell."""
    options: dict[str, Any] = {"init_values": 1.0} if "blocks.0.ls1.gamma" in tensors else {}
    first, second = (tensors.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if first is not None and second is not None and first.shape[0] == 2 * second.shape[1]:
        options |= SWIGLU
    return options
