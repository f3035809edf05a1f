"""`bench.export_model()`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bench.cache import NotCached, only_looking
from bench.deployment.bundle import About, Scale
from bench.deployment.destination import claim_export
from bench.deployment.scales import scale_of
from bench.deployment.writing import DTYPES, write_bundle
from bench.engine.graph import Graph
from bench.engine.handles import Model, Target
from bench.engine.plan import Plan, Wanted, make_plan, resolve
from bench.engine.step import Context
from bench.engine.study import Study
from bench.errors import BenchError, Skipped, unknown
from bench.interfaces.dataset import Dataset
from bench.interfaces.encoder import Encoder
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.registry import DATASETS
from bench.steps.evaluate import BestOfEach
from bench.steps.pretrain import Weights
from bench.steps.provenance import commit, packages
from bench.tiles.catalogue import is_ready, open_dataset, require_added
from bench.training.hardware import choose_hardware


class Exporting(Protocol):
    """Stands in for a protocol, so that an export takes the steps of a run, and finds them in the cache."""

    name, version = "export", 1


def export_model(
    method: Wanted[Method],
    out: str | os.PathLike[str],
    *,
    suite: str | os.PathLike[str] = "demo",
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

    With a `target`, it writes the classifier of the first repeat: the `evaluation` "probe" or "finetune".
    `keep_out` names the run's targets, if they were not the suite's. What is not cached is computed. Another
    model in `out` is replaced only with `overwrite`.
    """
    folder, dtype, hardware = Path(out).expanduser(), dtype.lower(), choose_hardware(device, precision)
    if dtype not in DTYPES:
        raise unknown("--dtype", dtype, DTYPES)
    plan = make_plan(
        method, Exporting, suite, source, target, settings, seed, evaluation, has_targets=target is not None
    )
    _require_one_model(plan)
    require_added((*plan.sources, *plan.targets))
    kept_out = resolve(DATASETS, keep_out, "keep-out") if keep_out else ()
    outputs = claim_export(folder, plan, dtype, [dataset.name for dataset in kept_out], overwrite)
    others = kept_out or filter(is_ready, map(DATASETS.get, plan.suite.targets))
    held_out = {dataset.name: dataset for dataset in (*others, *plan.targets)}
    # An export runs in fp32, so its head is fitted on such features.
    exact = plan.suite.model_copy(update={"fast_features": False})
    graph = Graph(
        replace(plan, suite=exact, held_out=tuple(held_out.values())), context := Context.on(hardware)
    )
    for node in graph.data:
        context.get(node)
    study = graph.study(plan.protocols[0], plan.methods[0], plan.seeds[0])
    model, tested = study.pretrain(study.sources[0]), next(iter(study.targets), None)
    weights = _pretrained(model, context)
    encoder, head, result = _classifier(study, model, tested) if tested else (weights.encoder(), None, {})
    tile_size = weights.outcome.input_size or plan.suite.tile_size
    if tested:
        tile_size = context.get(tested.store_for(model)).tiles.shape[-1]

    own, paths = _split_settings(weights.config)
    fitted_on = plan.targets if tested else plan.sources
    about = About(
        dtype="fp16" if dtype == "fp16" else "fp32",
        method=study.spec.method.name,
        settings=own,
        setup=weights.outcome.setup,
        tile_size=tile_size,
        stain=plan.suite.stain,
        preprocess=None,
        classes=context.get(tested.tiles).manifest.classes if tested else (),
        scale=scale_of(open_dataset(fitted_on[0])) if fitted_on else Scale(),
        synthetic=any(tiles and tiles.info.synthetic for tiles in (model.source, tested)),
        origin={"suite": plan.suite_name, "source": model.source and model.source.name, "seed": seed}
        | {"changes": dict(plan.changes), "weights": weights.outcome.content}
        | result
        | {"commit": commit(), "packages": packages()},
    )
    write_bundle(outputs, folder, about, encoder, head, study.spec.method, paths)
    return folder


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
    for flag, names in [
        (
            "method",
            [spec.method.name for spec in plan.methods if not spec.implied] + [*plan.broken],
        ),
        ("source", [dataset.name for dataset in plan.sources]),
        ("target", [dataset.name for dataset in plan.targets]),
        ("eval", plan.evaluations),
    ]:
        if len(names) > 1:
            raise BenchError(f"An export holds one model. Choose one of {', '.join(names)} with --{flag}.")
    if plan.evaluations and not plan.targets:
        raise BenchError("A classifier needs the labels of a dataset. Name it with --target.")
    [evaluator] = plan.evaluators_of(plan.protocols[0])
    if type(evaluator).restore is Evaluator.restore:
        raise BenchError(f"{evaluator.name} leaves no classifier to export. Use --eval probe or finetune.")


def _classifier(study: Study, model: Model, target: Target) -> tuple[Encoder, nn.Linear, dict[str, Any]]:
    [evaluation], context = study.evaluate(model, target), study.context
    [step], evaluator = evaluation.folds, evaluation.evaluator
    if isinstance(step, BestOfEach):
        step = BestOfEach(step.repeats[:1])
    try:
        scores, _ = context.get(replace(evaluation, folds=(step,)).score)
    except Skipped:
        raise BenchError(f"{study.spec.method.name} has no weights to fine-tune. Use --eval probe.") from None
    encoder, head = evaluator.restore(context.get(model.step).encoder(), context.get(step).weights(0))
    return (
        encoder,
        head,
        {"target": target.name, "evaluation": evaluator.name, "test": scores.repeats[0].test},
    )


def _split_settings(config: Settings) -> tuple[dict[str, Any], dict[str, object]]:
    """Those that the export holds, and the paths, which it does not. A checkpoint has done its work."""
    paths = {key: value for key, value in config if isinstance(value, Path)}
    needed: dict[str, object] = {
        f"method.{key}": value for key, value in paths.items() if key != "checkpoint"
    }
    return config.model_dump(mode="json", exclude=set(paths)), needed
