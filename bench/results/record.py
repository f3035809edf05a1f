"""The result record."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from bench.cache import digest
from bench.evaluation.bootstrap import Estimate
from bench.evaluation.predictions import Predictions
from bench.interfaces.protocol import EvaluationName, Sweep, Value
from bench.interfaces.settings import Settings
from bench.suites.overrides import flat

SCHEMA = 1
EVALUATIONS: tuple[str, ...] = get_args(EvaluationName)
RANKED_BY = "balanced_accuracy"
Relation = Literal["in-domain", "cross-dataset", "cross-disease"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Described(Settings):
    """The JSON Schema takes its descriptions from the docstrings."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Metric(Described):
    """Mean and sample deviation of the repeats in which the score is defined."""

    mean: Fraction | None
    std: float | None
    values: tuple[Fraction | None, ...]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> Self:
        defined = [value for value in values if value is not None]
        mean, std = fmean(defined) if defined else None, stdev(defined) if len(defined) > 1 else None
        return cls(mean=mean, std=std, values=tuple(values))

    @model_validator(mode="after")
    def _is_their_mean(self) -> Self:
        defined = [value for value in self.values if value is not None]
        if (self.mean is None) != (not defined) or abs((self.mean or 0) - fmean(defined or [0])) > 1e-9:
            raise ValueError("the mean is not that of the values")
        return self


class Interval(Described):
    """The 95% interval of the mean balanced accuracy, by bootstrap over the test set."""

    margin: Annotated[float, Field(ge=0)]
    """On either side."""
    over: Literal["groups", "tiles"]
    """Tiles of one slide are alike, so an interval over tiles is too narrow."""
    units: Annotated[int, Field(ge=2)]
    lone_class: bool = False
    """A class lies in one test group, which also makes it too narrow."""

    @classmethod
    def of(cls, estimate: Estimate) -> Self:
        over: Literal["groups", "tiles"] = "groups" if estimate.by_group else "tiles"
        return cls(
            margin=round(estimate.margin, 8), over=over, units=estimate.units, lone_class=estimate.lone_class
        )


class Cost(Described):
    parameters: int
    """Of the encoder."""
    tiles: int
    steps: int
    seconds: float
    """Of pretraining, without the search, on the device that the provenance names."""
    flops: int | None = None
    """Its products and convolutions, forward and backward; `None` if they could not be counted."""


class RateSearch(Described):
    method: str
    """Whose trials decided."""
    factors: tuple[float, ...]
    scores: tuple[float | None, ...]
    """Balanced accuracy on the source's validation tiles; `None` where the trial diverged or collapsed."""
    chosen: float


class Rounding(Described):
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


class Provenance(Described):
    command: str = ""
    """It makes this record again, given the same data and any files that it names."""
    config: dict[Literal["suite", "protocol", "method"], dict[str, Any]]
    changes: dict[str, Any]
    """What `--set` changed of the suite and the protocol, where it can move this score."""
    search: RateSearch | None
    data: dict[Literal["source", "target"], str]
    """Fingerprints."""
    seed: int
    code: str
    """A hash of the method's code, the files that it read, the training loop and library versions."""
    weights: str
    """A hash of the method's weights."""
    commit: str
    packages: dict[str, str]
    device: str
    precision: str


class Record(Described):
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
    main_metric: str = RANKED_BY
    """The one that tables show and rank by."""
    validation: Metric | None = None
    """The score on the validation tiles, on which the settings in `chosen` were picked."""
    interval: Interval | None = None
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
    _version: dict[str, str] = PrivateAttr(default_factory=dict)
    """What tells its row from other runs of the method on its board."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        config = self.provenance.config
        parts: list[tuple[str, Iterable[str], set[str]]] = [
            ("metrics", self.metrics, {RANKED_BY}),
            ("setting", self.setting, {self.sweep.across} if self.sweep else set()),
            ("provenance.data", self.provenance.data, {"target", "source"} if self.source else {"target"}),
            ("provenance.config", config, {"suite", "protocol"}),
            ("provenance.config.suite", config.get("suite", ()), {"epochs", "repeats"}),
        ]
        for where, present, needed in parts:
            if lacking := needed.difference(present):
                raise ValueError(f"{where} lacks {min(lacking)}")
        return self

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
    def is_ranked(self) -> bool:
        """Its board ranks methods, and is neither a sweep nor a test of rounding."""
        return not (self.sweep or self.rounding)

    @property
    def conditions(self) -> str:
        """Equal for records that may share a board, if their data agree too.

        It covers only the settings that can move this evaluation's score.
        """
        protocol = self.provenance.config["protocol"]
        return digest([self.suite, self.protocol, self.protocol_version, budget_of(self), protocol])

    @property
    def data(self) -> dict[tuple[str, str | None], str]:
        """Fingerprints by role and dataset."""
        return {(role, getattr(self, role)): value for role, value in self.provenance.data.items()}

    @property
    def identity(self) -> str:
        """Equal for runs of one experiment with the same code, precision and device."""
        return digest([experiment_of(self), self.provenance.code, precision_of(self), self.provenance.device])


def experiment_of(record: Record) -> str:
    """Equal for all runs of one cell and seed, such as before and after an edit of the method."""
    cell = [record.method, record.variant, record.source, record.target, record.setting]
    return digest([record.conditions, cell, record.provenance.data, record.provenance.seed])


def precision_of(record: Record) -> str | None:
    """That of training, and so `None` if nothing was trained."""
    is_frozen = not record.cost.steps and record.setting.get("evaluation") in ("probe", "knn")
    return None if is_frozen else record.provenance.precision


def budget_of(record: Record) -> dict[str, Any]:
    """The suite's settings that can move its score, by their dotted keys."""
    suite = record.provenance.config["suite"]
    return bearing_on(record.setting.get("evaluation"), dict(flat({"fast_features": False} | suite)), suite)


def changes_of(record: Record) -> dict[str, Any]:
    """Those that can move its score. A record of the first release lists the others too."""
    provenance = record.provenance
    return bearing_on(record.setting.get("evaluation"), provenance.changes, provenance.config["suite"])


def bearing_on(evaluation: Value, settings: Mapping[str, Any], suite: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the dotted `settings` that can move a score of this evaluation in this suite."""
    idle: set[str] = set()
    if evaluation in EVALUATIONS:
        idle = {name for name in EVALUATIONS if name != evaluation}
    if evaluation == "finetune":
        idle.add("fast_features")
    if suite.get("search", {}).get("factors"):
        idle.discard("probe")  # it judges the trials
    else:
        idle |= {"search.length", "search.repeats"}
    return {key: value for key, value in settings.items() if idle.isdisjoint({key, key.partition(".")[0]})}
