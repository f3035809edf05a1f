"""Does an encoder read the biology, or the hospital?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt, TypeAdapter

from bench import Cell, Context, Node, Protocol, Settings, Step, Study, register
from bench.evaluation.metrics import score
from bench.results.boards import Board
from bench.results.record import Metric, Robustness
from bench.results.tables import Layout
from bench.steps.data import Select
from bench.steps.evaluate import Evaluate, Outputs, joined_repeats
from bench.steps.features import Features
from bench.steps.splits import Splits
from bench.tiles.hospitals import HOSPITAL

from . import hospital_report
from .hospital_index import Tiles, robustness
from .hospital_report import KEY, KNOWN, NEW

SAVED = TypeAdapter[Robustness | None](Robustness | None)


@register("hospital")
class Hospital(Protocol):
    """Test on each hospital in turn, and on new patients of known ones; with the robustness index."""

    version = 2

    class Config(Settings):
        k: PositiveInt = 11
        """Neighbours of the robustness index. PathoROB has 11 for Camelyon."""

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        if study.plan.suite.tuning:
            study.skip("It would test on more than the tuning data.")
            return
        for model, target in study.pairs():
            if not target.has(HOSPITAL) or len(target.values(HOSPITAL)) < 2:
                study.skip(
                    f"{target.name} has no two hospitals. `bench data add --hospital` names their column."
                )
                continue
            on_new, on_known = list(study.evaluate(model, target.each_held_out(HOSPITAL))), []
            if leak := next(filter(None, map(study.leak_in, on_new)), None):
                study.skip(leak)
                continue
            if target.has("group"):
                on_known = list(study.evaluate(model, target.each_mixed_in(HOSPITAL)))
            else:
                study.skip(f"{target.name} has no patient or slide ids, and so gets no drop and no index.")
            for number, evaluation in enumerate([*on_new, *on_known]):
                is_new, index = number < len(on_new), None
                if is_new and on_known and evaluation.evaluator.needs == "features":
                    index = Index.of(
                        on_known[number].folds, target.tiles, self.config.k, target.suite.split_seed
                    )
                first = Described(
                    evaluation.folds, evaluation.target.tiles, evaluation.evaluator.main_metric, index
                )
                described = replace(evaluation, folds=(first, *evaluation.folds[1:]))
                yield study.record(model, target, described, {KEY: NEW if is_new else KNOWN})

    @classmethod
    def lay_out(cls, board: Board) -> Layout:
        return hospital_report.lay_out(board)


@dataclass(frozen=True)
class Index(Step[Robustness | None]):
    """Each tile is a query in the features of an encoder that was not pretrained on its patient."""

    kind, verb = "robustness", "index"

    features: tuple[Features, ...]
    folds: tuple[Node[Splits], ...]
    tiles: Select
    k: int
    seed: int

    @classmethod
    def of(cls, folds: Sequence[Node[Outputs]], tiles: Select, k: int, seed: int) -> "Index":
        frozen = [fold for fold in folds if isinstance(fold, Evaluate)]
        return cls(tuple(one.features for one in frozen), tuple(one.splits for one in frozen), tiles, k, seed)

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"hospitals": _numbered(context, self.tiles).hospitals.tolist()}

    def run(self, context: Context, folder: Path) -> None:
        queries: dict[Path, list[int]] = {}
        for features, splits in zip(self.features, self.folds, strict=True):
            queries.setdefault(context.get(features), []).extend(context.get(splits).tested)
        scored = np.unique(np.concatenate(list(queries.values())))
        views = ((torch.from_numpy(np.load(file)), np.array(rows)) for file, rows in queries.items())
        found = robustness(_numbered(context, self.tiles), scored, views, self.k, self.seed)
        (folder / "index.json").write_bytes(SAVED.dump_json(found))

    def load(self, context: Context, folder: Path) -> Robustness | None:
        return SAVED.validate_json((folder / "index.json").read_bytes())


@dataclass(frozen=True)
class Described(Node[Outputs]):
    """The first of the folds, with what the record says of them all."""

    folds: tuple[Node[Outputs], ...]
    tiles: Select
    metric: str
    index: Index | None

    def compute(self, context: Context) -> Outputs:
        selection, repeats = context.get(self.tiles), joined_repeats(map(context.get, self.folds))
        hospitals, labels, scores = selection.column(HOSPITAL), selection.manifest.labels, {}
        for name in sorted(set(hospitals[repeats[0].rows].tolist()) - {""}):
            values = []
            for repeat in repeats:
                own = hospitals[repeat.rows] == name
                rows, said = repeat.rows[own], repeat.probabilities[own]
                values.append(score(labels[rows], said)[self.metric] if np.isfinite(said).all() else None)
            scores[name] = Metric.of(values)
        index = context.get(self.index) if self.index else None
        return replace(context.get(self.folds[0]), fields={"hospitals": scores, "robustness": index})


def _numbered(context: Context, tiles: Select) -> Tiles:
    selection = context.get(tiles)
    names, manifest = selection.column(HOSPITAL), selection.manifest
    _, first, numbers = np.unique(names, return_index=True, return_inverse=True)
    # By their first tile, so that renaming a hospital changes no draw.
    return Tiles(manifest.labels, np.where(names == "", -1, first[numbers]), manifest.group_numbers)
