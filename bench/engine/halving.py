"""The step that sets 16 bits against 32: a pass in fp32, one from a 16-bit file, and one in 16 bits."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from bench.cache import cached
from bench.codehash import code_digest
from bench.engine.data import Target
from bench.engine.pretraining import Weights
from bench.engine.probing import classifiers_of
from bench.engine.scoring import Answers, Evaluation
from bench.evaluation.classifier import head_of
from bench.evaluation.recipes import RoundingCheck
from bench.evaluation.rounding import Pass, infer, not_finite, reload_from_file, without_preprocessing
from bench.results.record import Rounding
from bench.tiles.manifest import Rows
from bench.tiles.splits import stratified_order
from bench.training.hardware import Hardware

VERSION = 1
"""Of this step. Raise it with any change in this file that can move a figure."""
CODE = code_digest(infer, head_of, stratified_order)
PASSES = {  # the type of the file, and that of the arithmetic
    "fp32": (torch.float32, torch.float32),
    "fp16-stored": (torch.float16, torch.float32),
    "fp16-computed": (torch.float16, torch.float16),
}


def passes(
    probed: Evaluation,
    weights: Weights,
    target: Target,
    check: RoundingCheck,
    seed: int,
    hardware: Hardware,
    title: str,
) -> dict[str, Evaluation]:
    """By the names of `PASSES`. All use the probes of `probed`."""
    tested, manifest = target.tested, target.store.manifest
    sample = tested
    if hardware.device == "cpu":
        sample = np.sort(stratified_order(manifest, tested, np.random.default_rng(seed))[: check.cpu_sample])

    def build(folder: Path) -> None:
        exact = None
        for name, (stored, computed) in PASSES.items():
            encoder, heads = weights.encoder(), [head_of(probe) for probe in classifiers_of(probed)]
            file, everything = folder / "model.safetensors", nn.ModuleList([encoder, *heads])
            with without_preprocessing(encoder):
                size = reload_from_file(everything[:2], stored, file)  # what one deploys
            reload_from_file(everything[2:], stored, file)
            file.unlink()
            rows, device = tested if computed == torch.float32 else sample, torch.device(hardware.device)
            done = infer(
                encoder, heads, target.store.tiles, rows, computed, device, f"{name} pass of {title}"
            )
            exact = exact or done
            places = np.searchsorted(tested, rows)
            reference = replace(exact, features=exact.features[places], logits=exact.logits[:, places])
            ours, theirs = (_evaluated(probed, target, rows, one) for one in (done, reference))
            before, after = _score(theirs), _score(ours)
            cosine = _lowest_cosine(done.features, reference.features)
            outputs = {"features": done.features, "logits": done.logits}
            rounding = Rounding(
                device=hardware.description,
                tiles=len(rows),
                sampled=len(rows) < len(tested),
                file_bytes=size,
                score_change=None if before is None or after is None else after - before,
                agreement=float((ours.predictions.predicted == theirs.predictions.predicted).mean()),
                cosine=cosine if np.isfinite(cosine) else None,
                non_finite=sum(not_finite(everything.state_dict() | outputs).values()),
                tiles_per_second=len(rows) / max(done.seconds, 1e-6),
                peak_bytes=done.peak_bytes,
            )
            _with(ours, rounding).save(folder, name)

    assert probed.folder
    inputs = {"version": VERSION, "code": CODE, "probe": probed.folder.name, "device": hardware.description}
    with hardware.private_randomness():
        entry = cached("halving", inputs | {"sample": [len(sample), seed]}, build, subject=title)
    return {name: _judged(Evaluation.load(entry, name), check) for name in PASSES}


def _evaluated(probed: Evaluation, target: Target, rows: Rows, done: Pass) -> Evaluation:
    answers = []
    for split, logits, repeat in zip(target.splits, done.logits, probed.scores.repeats, strict=True):
        own = np.isin(rows, split.test)
        finite = logits.double().where(logits.isfinite(), torch.nan)  # softmax would hide minus infinity
        answers.append(Answers(rows[own], finite.softmax(dim=1).numpy()[own], repeat.chosen))
    return Evaluation.of("probe", target.store.manifest, answers, probed.scores.feature_spread)


def _score(evaluation: Evaluation) -> float | None:
    if (evaluation.predictions.predicted < 0).any():
        return None
    return fmean(repeat.test["balanced_accuracy"] or 0 for repeat in evaluation.scores.repeats if repeat.test)


def _lowest_cosine(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    cosines = F.cosine_similarity(ours.double(), theirs.double())
    return torch.where((ours == theirs).all(dim=1), 1, cosines).min().item()  # two zero vectors agree


def _judged(evaluation: Evaluation, check: RoundingCheck) -> Evaluation:
    found = evaluation.scores.rounding
    assert found
    beyond = {
        "non-finite": found.non_finite > 0,
        "score": not found.sampled and abs(found.score_change or 0) > check.max_score_change,
        "agreement": found.agreement < check.min_agreement,
        "cosine": (found.cosine or 0) < check.min_cosine,
    }
    exceeded = tuple(name for name, fails in beyond.items() if fails)
    return _with(evaluation, found.model_copy(update={"exceeded": exceeded, "passed": not exceeded}))


def _with(evaluation: Evaluation, rounding: Rounding) -> Evaluation:
    return Evaluation(evaluation.scores.model_copy(update={"rounding": rounding}), evaluation.predictions)
