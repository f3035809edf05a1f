"""Any image encoder on the Hugging Face hub, frozen. A repository's own code is never run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import timm

from bench import BenchError, Setup
from bench.errors import Unavailable
from bench.interfaces.method import Seen
from bench.weights.checkpoints import Mismatch, read_tensors
from bench.weights.exposure import seen_by
from bench.weights.hub import WEIGHTS, fetch, fetch_if_present

from .frozen import Family, Interpolation, Pooling, preprocess_for
from .timm_model import TimmFamily, stated_by_timm
from .timm_network import timm_network
from .transformers_model import TransformersTokens, has_cls_token, load_network, stated_by_processor

SHARDED, PROCESSOR = "model.safetensors.index.json", "preprocessor_config.json"


@dataclass(frozen=True)
class Card:
    """How a model's authors run it."""

    statistics: tuple[tuple[float, float, float], tuple[float, float, float]]
    interpolation: Interpolation | None = None
    """`None` leaves it to the model's files."""
    pooling: Pooling = "cls"
    input_size: int = 224
    crop: float = 1.0
    timm_args: Mapping[str, Any] = field(default_factory=dict)
    model_type: str | None = None
    """The class of transformers that stands in for the repository's own code."""

    @property
    def settings(self) -> dict[str, Any]:
        mean, std = self.statistics
        settings = {"input_size": self.input_size, "mean": mean, "std": std}
        settings |= {"crop": self.crop, "pooling": self.pooling}
        if self.interpolation:
            settings["interpolation"] = self.interpolation
        return settings


class HubModel(TimmFamily):
    repository: ClassVar[str]
    card: ClassVar[Card | None] = None

    def __init__(self, config: Family.Config, setup: Setup) -> None:
        super().__init__(config, setup)
        description, weights, *rest = self.downloads(config)
        about, card = _json(description), self.card
        if "architecture" in about:
            self._from_timm(about, weights, card)
        else:
            self._from_transformers(
                about, description.parent, PROCESSOR in (file.name for file in rest), card
            )

    @classmethod
    def downloads(cls, config: Family.Config) -> Sequence[Path]:
        """The description, the weights, then the rest."""
        repository, card = cls.repository, cls.card

        def get(*names: str) -> Path:
            return fetch(repository, *names, folder=config.folder)

        description = get("config.json")
        if "architecture" in _json(description):  # timm's key; transformers writes "architectures"
            return [description, get(*WEIGHTS)]
        if not find_spec("transformers"):
            raise Unavailable(f"{cls.name} needs the package transformers. Run `pip install transformers`.")
        weights = get(WEIGHTS[0], SHARDED, WEIGHTS[1])
        shards = set(_json(weights)["weight_map"].values()) if weights.name == SHARDED else ()
        files = [description, weights, *map(get, sorted(shards))]
        if card and card.interpolation:
            return files
        processor = fetch_if_present(repository, PROCESSOR, folder=config.folder)
        return [*files, processor] if processor else files

    @classmethod
    def seen(cls, config: Family.Config) -> Sequence[Seen]:
        """The folder may be an export's."""
        file = config.folder and config.folder / WEIGHTS[0]
        return seen_by(file) if file and file.is_file() else ()

    def _from_timm(self, about: Mapping[str, Any], weights: Path, card: Card | None) -> None:
        stated = stated_by_timm(about.get("pretrained_cfg", about))
        why_unknown = "its config.json does not give it"
        if card:
            stated |= card.settings
        elif origin := _inherited_from(about, self.repository):
            values = ", ".join(f"{key} {value}" for key, value in stated.items())
            why_unknown = f"its config.json only repeats that of other weights, timm's {origin} ({values})"
            stated = {}
        if self.repository.lower().startswith("timm/"):  # any other upload only inherits these
            self.credit(about.get("pretrained_cfg", about))
        try:
            network = timm_network(about, read_tensors(weights), card.timm_args if card else {})
        except Mismatch as error:
            raise BenchError(
                f"{weights} does not fit the {about['architecture']} of its config.json: {error}. "
                "If its model card gives timm further arguments, write an adapter with `bench new method`."
            ) from error
        self.use_timm(network, stated, why_unknown)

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
