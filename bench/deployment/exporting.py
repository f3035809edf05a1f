"""`bench.export_model()`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bench.cache import NotCached, only_looking
from bench.deployment.bundle import About, Scale
from bench.deployment.destination import claim_export
from bench.deployment.scales import scale_of
from bench.deployment.writing import DTYPES, write_bundle
from bench.engine.data import Data, Target
from bench.engine.fine_tuning import classifier_of
from bench.engine.plan import Plan, Wanted, make_plan, resolve
from bench.engine.probing import classifiers_of
from bench.engine.provenance import commit, packages
from bench.engine.recording import Pretrained
from bench.engine.study import Study
from bench.errors import BenchError, Diverged, unknown
from bench.evaluation.classifier import head_of
from bench.interfaces.dataset import Dataset
from bench.interfaces.encoder import Encoder
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.registry import DATASETS
from bench.tiles.catalogue import is_ready, open_dataset, require_added
from bench.training.hardware import Hardware, choose_hardware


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
    `keep_out` names the run's other targets. What is not cached is computed. Another model in `out` is
    replaced only with `overwrite`.
    """
    folder, dtype, hardware = Path(out).expanduser(), dtype.lower(), choose_hardware(device, precision)
    if dtype not in DTYPES:
        raise unknown("--dtype", dtype, DTYPES)
    request = os.fspath(suite), source, target, settings or {}, seed, evaluation
    plan = make_plan(method, Exporting, *request, has_targets=target is not None)
    _require_one_model(plan)
    # An export runs in fp32, so its head is fitted on such features.
    plan = replace(plan, suite=plan.suite.model_copy(update={"fast_features": False}))
    require_added((*plan.sources, *plan.targets))
    kept_out = resolve(DATASETS, keep_out, "keep-out") if keep_out else ()
    outputs = claim_export(folder, plan, dtype, [dataset.name for dataset in kept_out], overwrite)
    study = _as_it_ran(plan, kept_out, hardware)
    tested = Data(plan, hardware).target(plan.targets[0]) if plan.targets else None
    model = study.pretrain(study.sources[0])
    for text in model.source.notes if model.source else ():
        note(text)
    encoder, head, result = (
        _classifier(study, model, tested) if tested else (model.weights.encoder(), None, {})
    )

    own, paths = _split_settings(model.tuned.config)
    fitted_on = plan.targets if tested else plan.sources
    seen = study.as_seen_by(model, tested) if tested else None
    about = About(
        dtype="fp16" if dtype == "fp16" else "fp32",
        method=study.entrant.method.name,
        settings=own,
        setup=model.weights.outcome.setup,
        tile_size=seen.store.tiles.shape[-1]
        if seen
        else model.weights.outcome.input_size or plan.suite.tile_size,
        stain=plan.suite.stain,
        preprocess=None,
        classes=tested.manifest.classes if tested else (),
        scale=scale_of(open_dataset(fitted_on[0])) if fitted_on else Scale(),
        synthetic=any(tiles and tiles.info.synthetic for tiles in (model.source, tested)),
        origin={"suite": plan.suite_name, "source": model.source and model.source.name, "seed": seed}
        | {"changes": dict(plan.changes), "weights": model.weights.outcome.content}
        | result
        | {"commit": commit(), "packages": packages()},
    )
    write_bundle(outputs, folder, about, encoder, head, study.entrant.method, paths)
    return folder


def _as_it_ran(plan: Plan, kept_out: Sequence[type[Dataset]], hardware: Hardware) -> Study:
    """A run pretrains without the test tiles of all its targets, so other targets can mean another model."""

    def beside(others: Iterable[type[Dataset]]) -> Study:
        data = Data(replace(plan, targets=(*plan.targets, *others)), hardware)
        return Study(
            plan, plan.protocols[0], plan.entrants[0], hardware, [*map(data.source, plan.sources)], []
        )

    if not plan.sources:
        return beside(())
    if kept_out:
        require_added(others := list(kept_out))
        candidates = [others]
    else:
        others = list(filter(is_ready, map(DATASETS.get, plan.suite.targets)))
        # First what a run with exactly these options would have had.
        candidates = [[], others] if plan.targets else [others, []]
    for candidate in candidates:
        with suppress(NotCached, Diverged), only_looking():
            study = beside(candidate)
            study.pretrain(study.sources[0])
            return study
    note(
        "No run has left this model in the cache, so it is pretrained now. For a run's own model, "
        "give its options, and its other targets with --keep-out."
    )
    return beside(others)


def _require_one_model(plan: Plan) -> None:
    for flag, names in [
        (
            "method",
            [entrant.method.name for entrant in plan.entrants if not entrant.implied] + [*plan.broken],
        ),
        ("source", [dataset.name for dataset in plan.sources]),
        ("target", [dataset.name for dataset in plan.targets]),
        ("eval", plan.evaluations),
    ]:
        if len(names) > 1:
            raise BenchError(f"An export holds one model. Choose one of {', '.join(names)} with --{flag}.")
    if plan.evaluations and not plan.targets:
        raise BenchError("A classifier needs the labels of a dataset. Name it with --target.")
    if plan.evaluations == ("knn",):
        raise BenchError("Nearest neighbours leave no classifier to export. Use --eval probe or finetune.")


def _classifier(study: Study, model: Pretrained, target: Target) -> tuple[Encoder, nn.Linear, dict[str, Any]]:
    [name] = study.plan.evaluations_of(study.protocol)
    if name == "finetune":
        target = replace(target, splits=target.splits[:1])
    if (found := study.evaluation(name, model, target)) is None:
        raise BenchError(f"{study.entrant.method.name} has no weights to fine-tune. Use --eval probe.")
    result = {"target": target.name, "evaluation": name, "test": found.scores.repeats[0].test}
    if name == "finetune":
        tuned = classifier_of(found, model.weights)
        return tuned.encoder, tuned.head, result
    return model.weights.encoder(), head_of(classifiers_of(found)[0]), result


def _split_settings(config: Settings) -> tuple[dict[str, Any], dict[str, object]]:
    """Those that the export holds, and the paths, which it does not. A checkpoint has done its work."""
    paths = {key: value for key, value in config if isinstance(value, Path)}
    needed: dict[str, object] = {
        f"method.{key}": value for key, value in paths.items() if key != "checkpoint"
    }
    return config.model_dump(mode="json", exclude=set(paths)), needed
