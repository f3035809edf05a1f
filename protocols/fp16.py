"""The paper's reduction of a model to 16 bits. It shows how a plug-in adds a step and lays out its board."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveInt
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional as F

from bench import Cell, Context, Encoder, Node, Protocol, Record, Settings, Step, Study, register
from bench.evaluation.classifier import head_of, not_finite, stored_as
from bench.evaluation.features import BATCH_SIZE
from bench.evaluation.logistic import Classifier
from bench.evaluation.metrics import balanced_accuracy, hospital_weights
from bench.interfaces.settings import PositiveFraction
from bench.progress import progress
from bench.results.boards import Board
from bench.results.figures import COLOURS, new_figure, plain
from bench.results.plots import FLOOR, name_lines
from bench.results.pooling import row_label, with_labels
from bench.results.record import RANKED_BY, Rounding, tested_on
from bench.results.tables import ROW_HEADER, Layout, Row, Table, origin, percent, table_title
from bench.steps.evaluate import Evaluate, Outputs, RepeatOutput
from bench.steps.splits import Splits
from bench.tiles.manifest import Rows
from bench.tiles.splits import stratified_order
from bench.training.hardware import tf32
from bench.training.loader import to_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PASSES = {  # the type of the file, and that of the arithmetic
    "fp32": (torch.float32, torch.float32),
    "fp16-stored": (torch.float16, torch.float32),
    "fp16-computed": (torch.float16, torch.float16),
}
SAMPLED = "§"


class Tolerances(Settings):
    """How far a pass in 16 bits may be from the one in fp32."""

    max_score_change: NonNegativeFloat = 0.005
    """Of balanced accuracy, either way. A sample is too small to be judged by it."""
    min_agreement: PositiveFraction = 0.99
    min_cosine: PositiveFraction = 0.999
    cpu_sample: PositiveInt = 256
    """Test tiles for half-precision arithmetic on a CPU, where it is slow."""


@register("fp16")
class HalfPrecision(Protocol):
    """Store encoder and probe in 16 bits, run them in half precision, and compare both with fp32."""

    version = 2
    evaluations = ("probe",)

    class Config(Tolerances):
        pass

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        for model, target in study.pairs():
            evaluation = study.probe(model, target, exact=True)
            [probe] = evaluation.folds
            assert isinstance(probe, Evaluate)
            passes = Passes(probe, self.config.cpu_sample, target.suite.split_seed)
            for name in PASSES:
                judged = replace(evaluation, folds=(Verdict(passes, name, self.config),))
                yield study.record(model, target, judged, {"precision": name})

    def notes(self) -> Sequence[str]:
        check = self.config
        return [
            f"To pass: only finite values, {100 * check.min_agreement:g}% of predictions as in fp32, "
            f"a cosine of {check.min_cosine:g} for every tile and, except on a sample, "
            f"a change of at most {100 * check.max_score_change:g} points."
        ]

    @classmethod
    def lay_out(cls, board: Board) -> Layout | None:
        if not all(record.rounding for record in board):
            return None
        devices = "; ".join(sorted({_check(record).device for record in board}))
        note = (
            f"Each pass is set against fp32 on the same tiles, and ran once on: {devices}. "
            f"{SAMPLED} marks a sample of the test part, whose score is comparable with no other."
        )
        return Layout(list(_tables(board)), [note], _plot)


@dataclass(frozen=True)
class Passes(Step[Mapping[str, tuple[Outputs, Rounding]]]):
    """One for each of `PASSES`, all with the same probes."""

    kind = verb = "fp16"

    probe: Evaluate
    cpu_sample: int
    seed: int

    def depends_on(self, context: Context) -> Mapping[str, object]:
        return {"device": context.chip.description}

    def run(self, context: Context, folder: Path) -> None:
        probed, splits = context.get(self.probe), context.get(self.probe.splits)
        weights, store = context.get(self.probe.features.model), context.get(self.probe.features.store)
        device, tested, sample = torch.device(context.hardware.device), splits.tested, splits.tested
        if device.type == "cpu":
            shuffled = stratified_order(splits.manifest, tested, np.random.default_rng(self.seed))
            sample = np.sort(shuffled[: self.cpu_sample])
        exact = None
        for name, (stored, computed) in PASSES.items():
            encoder = weights.encoder()
            heads = [head_of(Classifier(**probed.weights(number))) for number in range(len(probed.folds))]
            file, everything = folder / "model.safetensors", nn.ModuleList([encoder, *heads])
            with without_preprocessing(encoder):
                size = reload_from_file(everything[:2], stored, file)  # what one deploys
            reload_from_file(everything[2:], stored, file)
            file.unlink()
            rows, title = (
                tested if computed == torch.float32 else sample,
                context.title(self, f"{name} pass of"),
            )
            done = infer(encoder, heads, store.tiles, rows, computed, device, title)
            exact = exact or done
            places = np.searchsorted(tested, rows)
            ours, theirs = (
                _outputs(probed, rows, done.logits),
                _outputs(probed, rows, exact.logits[:, places]),
            )
            before, after = (_score(one, splits) for one in (theirs, ours))
            cosine = _lowest_cosine(done.features, exact.features[places])
            results = {"features": done.features, "logits": done.logits}
            rounding = Rounding(
                device=context.hardware.description,
                tiles=len(rows),
                sampled=len(rows) < len(tested),
                file_bytes=size,
                score_change=None if before is None or after is None else after - before,
                agreement=float((_predicted(ours) == _predicted(theirs)).mean()),
                cosine=cosine if np.isfinite(cosine) else None,
                non_finite=sum(not_finite(everything.state_dict() | results).values()),
                tiles_per_second=len(rows) / max(done.seconds, 1e-6),
                peak_bytes=done.peak_bytes,
            )
            ours.save(folder, name)
            (folder / f"{name}-check.json").write_text(rounding.model_dump_json())

    def load(self, context: Context, folder: Path) -> Mapping[str, tuple[Outputs, Rounding]]:
        checks = {name: (folder / f"{name}-check.json").read_bytes() for name in PASSES}
        return {
            name: (Outputs.load(folder, name), Rounding.model_validate_json(checks[name])) for name in PASSES
        }


@dataclass(frozen=True)
class Verdict(Node[Outputs]):
    passes: Passes
    name: str
    tolerances: Tolerances

    def compute(self, context: Context) -> Outputs:
        (outputs, found), check = context.get(self.passes)[self.name], self.tolerances
        beyond = {
            "non-finite": found.non_finite > 0,
            "score": not found.sampled and abs(found.score_change or 0) > check.max_score_change,
            "agreement": found.agreement < check.min_agreement,
            "cosine": (found.cosine or 0) < check.min_cosine,
        }
        exceeded = tuple(name for name, fails in beyond.items() if fails)
        judged = found.model_copy(update={"exceeded": exceeded, "passed": not exceeded})
        return replace(outputs, fields={"rounding": judged})


def _outputs(probed: Outputs, rows: Rows, logits: Tensor) -> Outputs:
    folds = []
    finite = logits.double().where(logits.isfinite(), torch.nan)  # softmax would hide minus infinity
    for clean, of_fold in zip(probed.folds, finite, strict=True):
        tested = np.isin(rows, clean.rows)
        probabilities = of_fold.softmax(dim=1).numpy()[tested]
        folds.append(RepeatOutput(rows[tested], probabilities, clean.chosen, repeat=clean.repeat))
    return Outputs(folds, probed.feature_spread)


def _predicted(outputs: Outputs) -> NDArray[np.int64]:
    probabilities = np.concatenate([repeat.probabilities for repeat in outputs.repeats])
    return np.where(np.isfinite(probabilities).all(axis=1), probabilities.argmax(axis=1), -1)


def _score(outputs: Outputs, splits: Splits) -> float | None:
    if (_predicted(outputs) < 0).any():
        return None
    scores = []
    for repeat in (repeat for repeat in outputs.repeats if len(repeat.rows)):
        labels = splits.manifest.labels[repeat.rows]
        weights = hospital_weights(labels, splits.hospitals(repeat.rows))
        scores.append(balanced_accuracy(labels, repeat.probabilities.argmax(axis=1), weights))
    return fmean(scores)


def _lowest_cosine(ours: Tensor, theirs: Tensor) -> float:
    cosines = F.cosine_similarity(ours.double(), theirs.double())
    return torch.where((ours == theirs).all(dim=1), 1, cosines).min().item()  # two zero vectors agree


@dataclass(frozen=True, eq=False)
class Pass:
    """Over some tiles. The tensors are fp32, on the CPU."""

    features: Tensor
    logits: Tensor
    """(heads, tiles, classes)."""
    seconds: float
    peak_bytes: int | None
    """On a CUDA device, with the weights."""


@contextmanager
def without_preprocessing(encoder: Encoder) -> Iterator[Encoder]:
    """For what must not reach it, since it stays in fp32."""
    preprocess, encoder.preprocess = encoder.preprocess, nn.Identity()
    try:
        yield encoder
    finally:
        encoder.preprocess = preprocess


def reload_from_file(module: nn.Module, dtype: torch.dtype, path: Path) -> int:
    """Stores the module in `dtype`, fills it from that file, and returns the file's size."""
    path.write_bytes(save(stored_as(module.state_dict(), dtype)))
    module.load_state_dict(load_file(path))
    return path.stat().st_size


@torch.no_grad()
def infer(
    encoder: Encoder,
    heads: Sequence[nn.Module],
    tiles: NDArray[np.uint8],
    rows: Rows,
    dtype: torch.dtype,
    device: torch.device,
    title: str,
) -> Pass:
    """With weights and arithmetic in `dtype`, without autocast. Only the preprocessing stays in fp32."""
    cuda = device.type == "cuda"
    others = torch.cuda.memory_allocated() if cuda else 0
    modules = nn.ModuleList([encoder, *heads])
    with without_preprocessing(encoder):
        modules.to(dtype)
    modules.to(device).eval()

    def cast(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(part.to(dtype) if part.is_floating_point() else part for part in inputs)

    def step(taken: Rows) -> tuple[Tensor, Tensor]:
        features = encoder(to_device(tiles[taken], device)).to(dtype)
        logits = torch.stack([head(features) for head in heads])
        return features.to("cpu", torch.float32, copy=True), logits.to("cpu", torch.float32)

    with (
        tf32(allowed=False),
        encoder.network.register_forward_pre_hook(cast),
        progress(title, len(rows)) as advance,
    ):
        if cuda:
            step(rows[:BATCH_SIZE])  # loads the kernels, which is not to be timed
            torch.cuda.reset_peak_memory_stats()
        parts, started = [], time.monotonic()
        for start in range(0, len(rows), BATCH_SIZE):
            parts.append(step(rows[start : start + BATCH_SIZE]))
            advance(len(parts[-1][0]))
        seconds = time.monotonic() - started
    peak = torch.cuda.max_memory_allocated() - others if cuda else None
    modules.cpu()
    features, logits = zip(*parts, strict=True)
    return Pass(torch.cat(features), torch.cat(logits, dim=1), seconds, peak)


def _tables(board: Board) -> Iterator[Table]:
    def names(record: Record) -> list[str]:
        name = _row_name(record, board)
        return [f"{name} COLLAPSED" if record.collapsed else name, origin(record), _pass_name(record)]

    kinds = [
        ("scores", ["Verdict", "Balanced", "Change", "Agree", "Cosine", "Not finite"], _score_cells, 4),
        ("cost", ["File MB", "Tiles", "Tiles/s", "Peak MB"], _cost_cells, 3),
    ]
    for target, encoders in _by_target(board).items():
        records = [record for passes in encoders for record in passes]
        for what, header, cells, text_columns in kinds:
            sections = [[Row(names(r) + cells(r), [r]) for r in passes] for passes in encoders]
            title = table_title(f"Target {target}", what, records)
            yield Table(title, [*ROW_HEADER, "Pass", *header], sections, text_columns)


def _score_cells(record: Record) -> list[str]:
    found = _check(record)
    return [
        "pass" if found.passed else f"FAIL: {', '.join(found.exceeded)}",
        _marked(percent(record.metrics.get(RANKED_BY)), found.sampled),
        "n/a" if found.score_change is None else f"{100 * found.score_change:+z.2f}",
        f"{100 * found.agreement:.2f}",
        "n/a" if found.cosine is None else f"{found.cosine:.6f}",
        f"{found.non_finite:,}",
    ]


def _cost_cells(record: Record) -> list[str]:
    found = _check(record)
    return [
        f"{found.file_bytes / 1e6:.3f}",
        _marked(f"{found.tiles:,}", found.sampled),
        f"{found.tiles_per_second:,.{1 if found.tiles_per_second < 100 else 0}f}",
        "-" if found.peak_bytes is None else f"{found.peak_bytes / 1e6:,.0f}",
    ]


def _marked(text: str, sampled: bool) -> str:
    return f"{SAMPLED} {text}" if sampled else text


def _plot(title: str, board: Board) -> "Figure":
    targets = _by_target(board)
    height = 0.8 + sum(1.1 + 0.28 * len(encoders) for encoders in targets.values())
    figure = new_figure(title, 12, height, any(record.synthetic for record in board))
    grid, legend = figure.subplots(len(targets), 3, squeeze=False, sharey="row"), {}
    for (change, differ, size), (target, encoders) in zip(grid, targets.items(), strict=True):
        for line, passes in enumerate(encoders):
            for record, colour, marker in zip(passes, (FLOOR, *COLOURS), "|os", strict=False):
                found = _check(record)
                style = {"color": colour, "marker": marker, "linestyle": "", "fillstyle": "none"}
                change.plot(np.nan if found.score_change is None else 100 * found.score_change, line, **style)
                differ.plot(100 * (1 - found.agreement), line, **style)
                name = f"{_pass_name(record)} (on a sample)" if found.sampled else _pass_name(record)
                legend[plain(name)] = size.plot(found.file_bytes / 1e6, line, **style)[0]
        name_lines(change, [plain(_line_name(passes, board)) for passes in encoders])
        change.set_xlabel("Change of balanced accuracy (points)")
        differ.set(xlabel="Predictions that differ from fp32 (%)", title=plain(target))
        size.set_xlabel("File (MB)")
        for axes in (differ, size):
            axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _by_target(board: Board) -> dict[str, list[list[Record]]]:
    """Each encoder's passes, from fp32 down."""

    def encoder(record: Record) -> tuple[bool, str, bool, str]:
        name = with_labels(record.method, row_label(record), f"seed {record.provenance.seed}")
        return record.source is None, record.source or "", record.floor, name

    found: dict[str, dict[object, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in sorted(sorted(board, key=_pass_name, reverse=True), key=lambda r: (r.target, encoder(r))):
        found[tested_on(record)][encoder(record)].append(record)
    return {target: list(encoders.values()) for target, encoders in found.items()}


def _row_name(record: Record, board: Board) -> str:
    """A verdict belongs to one encoder, so each seed has its own rows."""
    seed = f"seed {record.provenance.seed}" if any(other.provenance.seed for other in board) else ""
    return with_labels(record.method, row_label(record), seed)


def _line_name(passes: Sequence[Record], board: Board) -> str:
    first = passes[0]
    name = _row_name(first, board)
    if first.source:
        name += f" from {first.source}"
    elif first.floor:
        name += " (floor)"
    return name if all(_check(record).passed for record in passes) else f"FAIL: {name}"


def _pass_name(record: Record) -> str:
    return ", ".join(str(value) for key, value in record.setting.items() if key != "evaluation")


def _check(record: Record) -> Rounding:
    assert record.rounding
    return record.rounding
