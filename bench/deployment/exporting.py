"""`bench.export_model()`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import isclose
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from bench.cache import NotCached, only_looking
from bench.deployment.bundle import (
    CONFIG,
    DTYPES,
    FILES,
    KEY,
    WEIGHTS,
    About,
    Scale,
    load_model,
    write_bundle,
)
from bench.deployment.bundle import Model as Exported
from bench.deployment.scales import scale_of
from bench.engine.graph import Graph
from bench.engine.handles import Evaluation, Model, Target
from bench.engine.method_spec import MethodSpec
from bench.engine.plan import Plan, Wanted, make_plan, resolve
from bench.engine.step import Context
from bench.engine.study import Study
from bench.errors import BenchError, Skipped, unknown
from bench.evaluation.pooling import SlideClassifier
from bench.interfaces.dataset import Dataset
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.method import Method, Seen
from bench.interfaces.protocol import Protocol
from bench.outputs import Outputs, written_in
from bench.progress import note
from bench.registry import DATASETS
from bench.steps.bags import SlideSelection
from bench.steps.evaluate import BestOfEach, FirstFold
from bench.steps.pretrain import Weights
from bench.steps.provenance import commit, packages
from bench.storage import Place
from bench.tiles.catalogue import never_added, open_dataset, require_added
from bench.tiles.manifest import Manifest, Rows
from bench.tiles.registrations import dataset_files
from bench.training.hardware import choose_hardware
from bench.weights.exposure import HASH_DIGITS, as_metadata


class Exporting(Protocol):
    """Stands in for a protocol, so that an export takes the steps of a run, and finds them in the cache."""

    name, version = "export", 1


def export_model(
    method: Wanted[Method],
    out: Place,
    *,
    suite: Place | None = None,
    init: Wanted[Method] | None = None,
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    keep_out: Wanted[Dataset] | None = None,
    evaluation: str | None = None,
    dtype: str = "fp32",
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Writes the encoder that `run` makes from these arguments into the folder `out`.

    With a `target`, it writes the first split's classifier: the `evaluation` "probe", "finetune" or "mil".
    `keep_out` names the run's targets, if they were not the suite's. What is not cached is computed. Another
    model in `out` is replaced only with `overwrite`.
    """
    folder, dtype, hardware = Path(out).expanduser(), dtype.lower(), choose_hardware(device, precision)
    if dtype not in DTYPES:
        raise unknown("--dtype", dtype, DTYPES)
    plan = make_plan(
        method,
        Exporting,
        suite,
        source,
        target,
        settings,
        seed,
        evaluation,
        init=init,
        has_targets=target is not None,
    )
    _require_one_model(plan)
    require_added((*plan.sources, *plan.targets))
    kept_out = resolve(DATASETS, keep_out, "keep-out") if keep_out else ()
    outputs = claim_export(folder, plan, dtype, [dataset.name for dataset in kept_out], overwrite)
    others = kept_out or _suites_targets(plan)
    held_out = {dataset.name: dataset for dataset in (*others, *plan.targets)}
    # An export runs in fp32, so its head is fitted on such features.
    exact = plan.suite.model_copy(update={"fast_features": False})
    context = Context.on(hardware)
    graph = Graph(replace(plan, suite=exact, held_out=tuple(held_out.values())), context)
    for node in graph.data:
        context.get(node)
    study = graph.study(plan.protocols[0], plan.methods[0], plan.seeds[0])
    model, tested = study.pretrain(study.sources[0]), next(iter(study.targets), None)
    scored = _scored(study, model, tested) if tested else None
    weights = _pretrained(model, context)
    encoder, head, result = _classifier(study, scored) if scored else (weights.encoder(), None, {})
    seen, fitted = list(_seen(study, model, scored)), _fitted(scored, context) if scored else ()
    data = [weights.outcome.outside_data, *(one.dataset + (" labels" if one.labels else "") for one in seen)]
    tile_size = weights.outcome.input_size or plan.suite.tile_size
    classes: tuple[str, ...] = ()
    if scored:
        tile_size, classes = context.get(scored.store).side, context.get(scored.target.tiles).manifest.classes
    pooling = head if isinstance(head, SlideClassifier) else None

    # The export holds no path. Opening it needs them again, but for a checkpoint, which has done its work.
    paths = {key: value for key, value in weights.config if isinstance(value, Path)}
    needed = {f"method.{key}": path for key, path in paths.items() if key != "checkpoint"}
    fitted_on = plan.targets if tested else plan.sources
    about = About(
        dtype="fp16" if dtype == "fp16" else "fp32",
        method=study.spec.method.name,
        settings=weights.config.model_dump(mode="json", exclude=set(paths)),
        setup=weights.outcome.setup,
        tile_size=tile_size,
        stain=plan.suite.stain,
        preprocess=None,
        classes=() if pooling else classes,
        slide_classes=classes if pooling else (),
        scale=scale_of(open_dataset(fitted_on[0])) if fitted_on else Scale(),
        synthetic=any(tiles and tiles.info.synthetic for tiles in (model.source, tested)),
        trained_on=tuple(dict.fromkeys(filter(None, data))),
        licence=weights.outcome.licence,
        origin={"suite": plan.suite_name, "source": model.source and model.source.name, "seed": seed}
        | {"changes": dict(plan.changes), "weights": weights.outcome.content}
        | _init_of(study.spec)
        | result
        | {"commit": commit(), "packages": packages()},
    )
    exported = Exported(about, encoder, head if isinstance(head, nn.Linear) else None, pooling=pooling)
    write_bundle(
        outputs, folder, exported, study.spec.method, needed, as_metadata([*study.spec.seen, *seen], fitted)
    )
    return folder


def _seen(study: Study, model: Model, scored: Evaluation | None) -> Iterator[Seen]:
    """What has shaped the encoder here."""
    if (source := model.source) and model.took_steps:
        training, labels = study.context.get(source.training), study.spec.method.supervised
        hashes = _hashes(training.manifest, training.rows)
        yield Seen(dataset=source.name, cohort=source.info.cohort, labels=labels, tiles=hashes)
    if scored and scored.evaluator.needs == "encoder":
        target, hashes = scored.target, _fitted(scored, study.context)
        yield Seen(dataset=target.name, cohort=target.info.cohort, labels=True, tiles=hashes)


def _fitted(scored: Evaluation, context: Context) -> tuple[str, ...]:
    """The tiles that the classifier has learnt from."""
    selection, rows = context.get(scored.target.tiles), context.get(scored.target.folds[0]).folds[0].labelled
    if not isinstance(selection, SlideSelection):
        return _hashes(selection.manifest, rows)
    slides = np.repeat(np.arange(len(selection.sizes)), selection.sizes)
    return _hashes(selection.tiles, np.flatnonzero(np.isin(slides, rows)))


def _hashes(manifest: Manifest, rows: Rows) -> tuple[str, ...]:
    return tuple(sorted({pixels[:HASH_DIGITS] for pixels in manifest.pixels[rows].tolist()}))


def _init_of(spec: MethodSpec) -> dict[str, Any]:
    return {"init": {"method": spec.init.method.name, **spec.init.variant}} if spec.init else {}


def _suites_targets(plan: Plan) -> list[type[Dataset]]:
    """Those that the model's run is taken to have kept out of its pretraining."""
    targets = list(map(DATASETS.get, plan.suite.targets))
    if not plan.sources or any(one.name not in (kind.name for kind in targets) for one in plan.targets):
        return []  # it has no pretraining, or its run did not have the suite's targets
    absent = never_added(targets, plan.sources)
    for dataset, reason in absent.items():
        note(f"Skipped the target {dataset.name}: {reason}")
    return [dataset for dataset in targets if dataset not in absent]


def _pretrained(model: Model, context: Context) -> Weights:
    if model.source:
        for text in context.get(model.source.training).notes:
            note(text)
        try:
            with only_looking():
                context.get(model.step)
        except NotCached:
            note(
                "No run has left this model in the cache, so it is pretrained now. For a run's own model, "
                "give its options, and its targets with --keep-out."
            )
    return context.get(model.step)


def _require_one_model(plan: Plan) -> None:
    chosen = {
        "method": [spec.method.name for spec in plan.methods if not spec.implied] + [*plan.broken],
        # After a pool, the target may be named as a source too, as in its run.
        "source": [one.name for one in plan.sources if one is plan.sources[0] or one not in plan.targets],
        "target": [dataset.name for dataset in plan.targets],
        "eval": list(plan.evaluations),
    }
    for flag, names in chosen.items():
        if len(names) > 1:
            raise BenchError(f"An export holds one model. Choose one of {', '.join(names)} with --{flag}.")
    if plan.evaluations and not plan.targets:
        raise BenchError("A classifier needs the labels of a dataset. Name it with --target.")
    [evaluator] = plan.evaluators_of(plan.protocols[0])
    if type(evaluator).restore is Evaluator.restore:
        raise BenchError(
            f"{evaluator.name} leaves no classifier to export. Use --eval probe, finetune or mil."
        )


def _scored(study: Study, model: Model, target: Target) -> Evaluation:
    """A classifier comes with its test scores. Of an evaluator's variants, it is the last."""
    evaluations = list(study.evaluate(model, target))
    if reason := next(filter(None, [*study.skipped, *map(study.leak_in, evaluations)]), None):
        raise BenchError(f"{study.spec.name} cannot be scored on {target.name}. {reason}")
    return evaluations[-1]


def _classifier(study: Study, evaluation: Evaluation) -> tuple[Encoder, nn.Module, dict[str, Any]]:
    [step], evaluator, context = evaluation.folds, evaluation.evaluator, study.context
    step = BestOfEach(step.folds[:1]) if isinstance(step, BestOfEach) else FirstFold(step)
    try:
        scores, _ = context.get(replace(evaluation, folds=(step,)).score)
    except Skipped:
        raise BenchError(f"{study.spec.method.name} has no weights to fine-tune. Use --eval probe.") from None
    pretrained = context.get(evaluation.models[0].step).encoder()
    encoder, head = evaluator.restore(pretrained, context.get(step).weights(0))
    if not isinstance(head, nn.Linear | SlideClassifier):
        raise BenchError(f"{evaluator.name} gives a head that cannot be exported. Give an nn.Linear.")
    result = {"target": evaluation.target.name, "evaluation": evaluator.name, **evaluation.setting}
    return encoder, head, result | {"test": scores.repeats[0].test}


def claim_export(folder: Path, plan: Plan, dtype: str, kept_out: Sequence[str], overwrite: bool) -> Outputs:
    """Refuses a folder that holds another model than the one that this plan exports."""
    spec, [evaluator] = plan.methods[0], plan.evaluators_of(plan.protocols[0])
    files = [folder / name for name in (FILES if evaluator.needs == "bags" else (CONFIG, WEIGHTS))]
    origin = {
        "suite": plan.suite_name,
        "source": plan.sources[0].name if plan.sources and spec.trains else None,
        "seed": plan.seeds[0],
        "changes": dict(plan.changes),
        "target": plan.targets[0].name if plan.targets else None,
        "evaluation": evaluator.name if plan.targets else None,
    } | _init_of(spec)
    settings = {key: value for key, value in spec.config if key in spec.asked}
    if spec.method.member_path:
        settings["weights"] = spec.variant["weights"]
    job = [spec.method.name, settings, origin, dtype, sorted(kept_out)]
    is_earlier = CONFIG not in written_in(folder) and _is_export_of(folder, plan, dtype, origin)
    outputs = Outputs("export", job, overwrite, lambda path: is_earlier)
    outputs.claim(files, chain(_weights_read(plan), dataset_files(files)))
    return outputs


def _weights_read(plan: Plan) -> Iterator[Path]:
    """What the method's settings or its name point to: a checkpoint, or the folder of a model."""
    for spec in filter(None, [plan.methods[0], plan.methods[0].init]):
        for path in (spec.method.member_path, *dict(spec.config).values()):
            if isinstance(path, Path):
                yield from (path, path / CONFIG, path / WEIGHTS)


def _is_export_of(folder: Path, plan: Plan, dtype: str, origin: dict[str, Any]) -> bool:
    """Without a receipt, its config has to tell, and its weights must still be those of that config."""
    spec = plan.methods[0]
    if any(_weights_read(plan)):
        return False  # the config does not say which file it was
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, BenchError):
        about = json.loads((folder / CONFIG).read_bytes())[KEY]
        wanted, found = spec.config.model_dump(mode="json"), dict(about["settings"])
        if "learning_rate" in wanted.keys() - spec.given:
            searched = [wanted["learning_rate"] * factor for factor in plan.suite.search.factors]
            if any(isclose(lr, found["learning_rate"]) for lr in searched):
                del found["learning_rate"]
        if (
            (about["method"], about["dtype"]) == (spec.method.name, dtype)
            and ("init" in about["origin"]) == ("init" in origin)
            and {key: about["origin"].get(key) for key in origin} == json.loads(json.dumps(origin))
            and found == {key: wanted.get(key) for key in found}
        ):
            load_model(folder, method=spec.method)
            return True
    return False
