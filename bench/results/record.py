"""The result record."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cache
from statistics import fmean, stdev
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from bench.cache import digest
from bench.evaluation.estimate import Variance, critical_t
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.evaluation.metrics import MAIN_METRICS
from bench.evaluation.predictions import Predictions, TileDetails
from bench.interfaces.protocol import Sweep, Value
from bench.interfaces.settings import Settings
from bench.suites.overrides import flat
from bench.suites.suite import Budget, as_key

SCHEMA = 6
"""Version 2 added `main_metric` and `validation`, version 3 `design` and `interval.freedom`, version 4
`init` and `licence`, version 5 `unit`, `hospitals` and `robustness`, and version 6 `robustness.freedom`."""
SIZES = {"tile_size", "vit", "resnet", "readout.resnet_stages"}
"""The suite's keys that shape its own networks, and no encoder from elsewhere."""
EVALUATIONS = ("probe", "knn", "finetune", "few-shot", "mil")
"""The built-in ones, which have a table in every suite. Any other has its table only in its own records."""
ON_FROZEN_FEATURES = ("probe", "knn", "few-shot", "mil")
RANKED_BY = "balanced_accuracy"
"""Unless a record names another main metric."""
REWEIGHTED = ", reweighted"
"""The ending of a design whose test tiles are weighted by hospital."""
Relation = Literal["in-domain", "cross-dataset", "cross-disease"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Described(Settings):
    """The JSON Schema takes its descriptions from the docstrings."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Metric(Described):
    """Mean and standard deviation of the repeats in which the score is defined."""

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
    """The 95% interval of the main metric's mean over test groups, for this seed alone."""

    margin: Annotated[float, Field(ge=0)]
    """On either side, and at most 1."""
    over: Literal["groups", "tiles"]
    """Tiles of one slide are alike, so an interval over tiles is too narrow."""
    units: Annotated[int, Field(ge=1)]
    lone_class: bool = False
    """A class lies in one test group, which also makes it too narrow."""
    freedom: Annotated[float, Field(ge=1)] | None = None
    """Its degrees of freedom; where they are not given, one less than the units."""

    @classmethod
    def of(cls, predictions: Predictions, metric: str = RANKED_BY) -> Self | None:
        """`None` if a prediction is missing."""
        grouping = Grouping([("", predictions)])
        if (effects := jackknife(predictions, "", grouping, metric)) is None:
            return None
        estimate = effects.estimate()
        return cls(
            margin=round(min(1, estimate.margin), 8),
            over="tiles" if effects.over_tiles else "groups",
            units=len(np.unique(grouping.of("", predictions).numbers)),
            lone_class=effects.lone_class,
            freedom=round(estimate.freedom, 6),
        )

    @property
    def variance(self) -> Variance:
        return _variance(self.margin, self.freedom or max(1, self.units - 1))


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


class Robustness(Described):
    """Whether a tile's nearest neighbours share its class or its hospital (PathoROB's robustness index)."""

    index: Fraction | None
    """Of the neighbours that share just one of the two, the fraction that share the class."""
    margin: Annotated[float, Field(ge=0)] | None
    """Student's t times its standard error over patients. Without `freedom` it is too small."""
    freedom: Annotated[float, Field(ge=1)] | None = None
    """The interval's degrees of freedom."""
    chance: Fraction
    """The index of features that tell nothing."""
    knn: Fraction
    """The balanced accuracy of the neighbours' vote between the two classes of a block."""
    k: int
    blocks: int
    """Each has two classes in two hospitals, with as many tiles of each."""

    @property
    def variance(self) -> Variance | None:
        if self.margin is None or self.freedom is None:
            return None
        return _variance(self.margin, self.freedom)


def _variance(margin: float, freedom: float) -> Variance:
    return Variance((margin / critical_t(freedom)) ** 2, freedom)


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


class Untouched(Described):
    """The row of the encoder that a continued pretraining started from."""

    method: str
    variant: dict[str, Any]
    weights: str
    """As in its provenance."""

    def is_of(self, record: "Record") -> bool:
        theirs = record.method, record.variant, record.provenance.weights
        return theirs == (self.method, self.variant, self.weights)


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
    init: Untouched | None = None
    source: str | None
    target: str
    design: str | None = None
    """How the test tiles were chosen, such as "official test part". Before version 3, records do not say."""
    unit: Literal["tile", "slide"] = "tile"
    """What was classified."""
    relation: Relation | None
    setting: dict[str, Value]
    sweep: Sweep | None = None
    metrics: dict[str, Metric]
    main_metric: str = RANKED_BY
    """The one that tables show and rank by: balanced_accuracy, accuracy, macro_f1 or auc."""
    validation: Metric | None = None
    """The score on the validation tiles, on which the settings in `chosen` were picked."""
    interval: Interval | None = None
    recall: dict[str, Metric] = Field(default_factory=dict)
    """By class."""
    hospitals: dict[str, Metric] = Field(default_factory=dict)
    """The main metric in each."""
    robustness: Robustness | None = None
    rounding: Rounding | None = None
    chosen: dict[str, list[float]]
    """Settings picked on validation, for each repeat."""
    floor: bool
    supervised: bool
    """It was trained with the source's labels."""
    outside_data: str | None
    """What its starting weights had seen, if they came from elsewhere."""
    licence: str | None = None
    """Of those weights."""
    synthetic: bool
    feature_spread: float
    collapsed: bool
    cost: Cost
    notes: tuple[str, ...]
    provenance: Provenance
    _predictions: Predictions | None = PrivateAttr(default=None)
    _details: TileDetails | None = PrivateAttr(default=None)
    _version: dict[str, str] = PrivateAttr(default_factory=dict)
    """What tells its row from other runs of the method on its board."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.main_metric not in MAIN_METRICS:
            raise ValueError(f"main_metric must be one of {', '.join(MAIN_METRICS)}")
        config = self.provenance.config
        parts: list[tuple[str, Iterable[str], set[str]]] = [
            ("metrics", self.metrics, {self.main_metric}),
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

    @property
    def details(self) -> TileDetails | None:
        """Only of a record that has just been computed."""
        return self._details

    def with_predictions(self, predictions: Predictions | None, details: TileDetails | None = None) -> Self:
        record = self.model_copy()
        record._predictions, record._details = predictions, details
        return record

    def to_json(self) -> dict[str, Any]:
        """A record of an earlier version stays one, so that the release that wrote it can still read it."""
        later: dict[str, Any] = {}
        if self.schema_version < 2:
            later |= dict.fromkeys({"main_metric", "validation"} - self.model_fields_set, True)
        if self.schema_version < 3:
            later |= {"design": True, "interval": {"freedom"}}
        if self.schema_version < 4:
            later |= {"init": True, "licence": True}
        if self.schema_version < 5:
            later |= {"unit": True, "hospitals": True, "robustness": True}
        elif self.schema_version < 6:
            later |= {"robustness": {"freedom"}}
        return self.model_dump(mode="json", by_alias=True, exclude=later)

    @property
    def is_ranked(self) -> bool:
        """Its board ranks methods, and is neither a sweep nor a precision check."""
        return not (self.sweep or self.rounding)

    @property
    def conditions(self) -> str:
        """Equal for records that may share a board, if their data agree too.

        It covers only the settings that can move this evaluation's score. A suite key at its default is left
        out, so that a new key changes nothing for the records that were written before it.
        """
        defaults = _defaults(Budget).items()
        return digest(dict(item for item in settings_of(self).items() if item not in defaults))

    @property
    def data(self) -> dict[tuple[str, str | None], str]:
        """Fingerprints by role and dataset."""
        return {(role, getattr(self, role)): value for role, value in self.provenance.data.items()}

    @property
    def identity(self) -> str:
        """Equal for runs of one experiment with the same code, precision and device."""
        return digest([experiment_of(self), self.provenance.code, precision_of(self), self.provenance.device])


def cell_of(record: Record) -> str:
    """Equal for all runs and seeds of one method's variant in one cell."""
    cell = [record.method, record.variant, record.source, record.target, record.setting]
    if record.design:
        cell.append(record.design)
    return digest([record.conditions, cell, record.provenance.data])


def tested_on(record: Record) -> str:
    """Its target with the design. No table, row or plot may mix two of these."""
    return f"{record.target}, {record.design}" if record.design else record.target


def strength_of_design(record: Record) -> tuple[bool, int]:
    """Of two designs for one source and target, a mean takes only the stronger."""
    return (record.design or "").endswith(REWEIGHTED), record.interval.units if record.interval else 0


def fingerprints_of(record: Record) -> dict[str, str]:
    """By what they are of. A target has one for each design."""
    names = {"source": record.source, "target": tested_on(record)}
    return {f"{role} {names[role]}": value for role, value in record.provenance.data.items()}


def experiment_of(record: Record) -> str:
    """Equal for all runs of one cell and seed, such as before and after an edit of the method."""
    return digest([cell_of(record), record.provenance.seed])


def is_tuning(record: Record) -> bool:
    """It was scored on the tuning data, and on no test tile."""
    return bool(record.provenance.config["suite"].get("tuning"))


def kept_the_probe(record: Record) -> bool:
    """It is a fine-tuning in which at least half of the folds chose the probe that they started from."""
    epochs = record.chosen.get("epoch", [])
    return record.setting.get("evaluation") == "finetune" and 2 * epochs.count(0) >= len(epochs) > 0


def precision_of(record: Record) -> str | None:
    """That of training, and so `None` if nothing was trained."""
    is_frozen = not record.cost.steps and record.setting.get("evaluation") in ON_FROZEN_FEATURES
    return None if is_frozen else record.provenance.precision


def settings_of(record: Record) -> dict[str, Any]:
    """What can move its score, other than its method and data, by dotted keys.

    A record that lacks a suite key was written before that key, and so ran at its default.
    """
    config, evaluation = record.provenance.config, _evaluation(record)
    budget = _defaults(Budget) | dict(flat(config["suite"]))
    return {
        "suite": record.suite,
        "protocol": record.protocol,
        "protocol_version": record.protocol_version,
        **bearing_on(evaluation, budget, config["suite"]),
        **dict(flat(config["protocol"], "protocol.")),
        f"{as_key(str(record.setting.get('evaluation')))}.main_metric": record.main_metric,
    }


def changes_of(record: Record) -> dict[str, Any]:
    """Those that can move its score. A record of the first release lists the others too."""
    provenance = record.provenance
    return bearing_on(_evaluation(record), provenance.changes, provenance.config["suite"])


def differences(a: Record, b: Record) -> dict[str, tuple[Any, Any]]:
    """The settings that can move both scores and differ, each with its two values."""
    ours, theirs = settings_of(a), settings_of(b)
    evaluations = {as_key(str(record.setting.get("evaluation"))) for record in (a, b)}

    def binds_both(key: str) -> bool:
        if key in ours and key in theirs:
            return True
        belongs_to_one = len(evaluations) > 1 and key.partition(".")[0] in evaluations
        return not (belongs_to_one or key in _defaults(Budget))

    values = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if binds_both(key)}
    return {key: pair for key, pair in values.items() if pair[0] != pair[1]}


def bearing_on(evaluation: Value, settings: Mapping[str, Any], suite: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the dotted `settings` that can move a score of this evaluation in this suite.

    The table of another evaluation cannot. With `None` for the evaluation, every table can.
    """
    idle = {"continued"}  # these label the rows that they shape
    if evaluation is not None:
        tables = {key.partition(".")[0] for key in settings if "." in key}
        outside = tables - {*suite, *Budget.model_fields, "protocol"}
        idle |= {as_key(name) for name in (*EVALUATIONS, *outside) if name != evaluation}
    if evaluation in ("finetune", "mil"):
        idle.add("fast_features")
    if evaluation == "finetune" and suite.get("finetune", {}).get("start") == "probe":
        idle.discard("probe")
    if not suite.get("pretraining", True):
        idle |= {"epochs", "recipe", "search", "decoder", *SIZES}
        if evaluation in ON_FROZEN_FEATURES:
            idle.add("batch_size")
    elif suite.get("search", {}).get("factors"):
        idle.discard("probe")  # it judges the trials
    else:
        idle |= {"search.further", "search.length", "search.repeats"}
    return {key: value for key, value in settings.items() if not is_among(key, idle)}


def is_among(key: str, keys_and_tables: Set[str]) -> bool:
    return not keys_and_tables.isdisjoint({key, key.partition(".")[0]})


def _evaluation(record: Record) -> Value:
    """`None` if a protocol put a name of its own there, which hides the evaluation that ran."""
    name = record.setting.get("evaluation")
    return name if name in EVALUATIONS or name in record.provenance.config["suite"] else None


@cache
def _defaults(budget: type[Budget]) -> dict[str, Any]:
    return dict(flat(budget().model_dump(mode="json")))
