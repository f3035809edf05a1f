"""The result record."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr

from bench.cache import digest
from bench.evaluation.predictions import Predictions
from bench.interfaces.protocol import Sweep, Value
from bench.interfaces.settings import Settings

SCHEMA = 1
Relation = Literal["in-domain", "cross-dataset", "cross-disease"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Metric(Settings):
    """Mean and sample deviation of the repeats in which the score is defined."""

    mean: Fraction | None
    std: float | None
    values: tuple[Fraction | None, ...]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> Self:
        defined = [value for value in values if value is not None]
        mean, std = fmean(defined) if defined else None, stdev(defined) if len(defined) > 1 else None
        return cls(mean=mean, std=std, values=tuple(values))


class Cost(Settings):
    parameters: int
    """Of the encoder."""
    tiles: int
    steps: int
    seconds: float
    """Of pretraining, without the search, on the device that the provenance names."""
    flops: int | None = None
    """Its products and convolutions, forward and backward; `None` if they could not be counted."""


class RateSearch(Settings):
    method: str
    """Whose trials decided."""
    factors: tuple[float, ...]
    scores: tuple[float | None, ...]
    """Balanced accuracy on the source's validation tiles; `None` where the trial diverged or collapsed."""
    chosen: float


class Rounding(Settings):
    """One pass over test tiles, set against the fp32 pass over the same tiles."""

    device: str
    tiles: int
    sampled: bool
    """They are not the whole test part."""
    file_bytes: int
    """Of the encoder and one classifier."""
    score_change: float | None
    """Of the mean balanced accuracy."""
    agreement: Fraction
    cosine: float | None
    """The lowest between a tile's two feature vectors."""
    non_finite: int
    """Weights, features and logits."""
    tiles_per_second: float
    peak_bytes: int | None
    """On a CUDA device."""
    exceeded: tuple[str, ...] = ()
    """The tolerances that it fails."""
    passed: bool = True


class Provenance(Settings):
    config: dict[Literal["suite", "protocol", "method"], dict[str, Any]]
    changes: dict[str, Any]
    """What `--set` changed of the suite and the protocol."""
    search: RateSearch | None
    data: dict[Literal["source", "target"], str]
    """Fingerprints."""
    seed: int
    code: str
    """A hash of the method's code and of its libraries' versions."""
    weights: str
    """A hash of the method's weights."""
    commit: str
    packages: dict[str, str]
    device: str
    precision: str


class Record(Settings):
    """The scores of one encoder on one target in one setting."""

    model_config = ConfigDict(populate_by_name=True)

    schema_version: int = Field(default=SCHEMA, alias="schema")
    suite: str
    protocol: str
    protocol_version: int
    method: str
    variant: dict[str, Any]
    """The method's settings that differ from its defaults, and those that it always shows."""
    source: str | None
    target: str
    relation: Relation | None
    setting: dict[str, Value]
    sweep: Sweep | None = None
    metrics: dict[str, Metric]
    recall: dict[str, Metric] = Field(default_factory=dict)
    """By class."""
    rounding: Rounding | None = None
    chosen: dict[str, list[float]]
    """Settings picked on validation, for each repeat."""
    floor: bool
    supervised: bool
    """It was trained with the source's labels."""
    outside_data: str | None
    """What its starting weights had seen, if they came from elsewhere."""
    synthetic: bool
    feature_spread: float
    collapsed: bool
    cost: Cost
    notes: tuple[str, ...]
    provenance: Provenance
    _predictions: Predictions | None = PrivateAttr(default=None)

    @property
    def predictions(self) -> Predictions | None:
        """Stored beside the record, not in it."""
        return self._predictions

    def with_predictions(self, predictions: Predictions) -> Self:
        record = self.model_copy()
        record._predictions = predictions
        return record

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    @property
    def conditions(self) -> str:
        """Equal for records that may share a board, if their data agree too."""
        config = self.provenance.config
        return digest([self.suite, self.protocol, self.protocol_version, config["suite"], config["protocol"]])

    @property
    def data(self) -> dict[tuple[str, str | None], str]:
        """Fingerprints by role and dataset."""
        return {(role, getattr(self, role)): value for role, value in self.provenance.data.items()}

    @property
    def identity(self) -> str:
        """Equal for two runs of the same experiment, such as before and after an edit of the method."""
        provenance = self.provenance
        cell = [self.method, self.variant, self.source, self.target, self.setting]
        return digest([self.conditions, cell, provenance.data, provenance.seed])
