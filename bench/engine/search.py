"""The learning-rate search: the same short trials for every method, judged without any test tile."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from bench.engine.data import Source
from bench.engine.plan import RATE, Entrant, enter
from bench.engine.pretraining import pretrain
from bench.engine.probing import features, probe
from bench.errors import Diverged
from bench.interfaces.settings import Settings
from bench.progress import note
from bench.registry import METHODS
from bench.results.record import RateSearch
from bench.suites.suite import Suite
from bench.tiles.splits import validation_splits
from bench.training.hardware import Hardware
from bench.training.spread import COLLAPSED_BELOW


@dataclass(frozen=True)
class Tuned:
    config: Settings
    search: RateSearch | None = None
    notes: tuple[str, ...] = ()


def is_searched(entrant: Entrant, suite: Suite) -> bool:
    return bool(suite.search.factors and suite.epochs) and RATE not in entrant.given


def tune(entrant: Entrant, source: Source, suite: Suite, hardware: Hardware, *, reads_labels: bool) -> Tuned:
    """Trials use the suite's seed, so that all training seeds of a method get one rate.

    Without labels to judge the trials, the middle factor is taken.
    """
    name, factors = entrant.method.name, sorted(suite.search.factors)
    if not is_searched(entrant, suite):
        return Tuned(entrant.config)
    if RATE not in type(entrant.config).model_fields:
        return Tuned(entrant.config, notes=(f"{name} has no setting {RATE}, so its rate was not searched.",))
    shared = entrant.method.shares_rate_with
    tried = enter(METHODS.get(shared), suite, {}) if shared else entrant
    if RATE in tried.given:  # the suite fixes the rate that this method shares
        return Tuned(entrant.config.model_copy(update={RATE: getattr(tried.config, RATE)}))

    splits = validation_splits(source.store.manifest, source.rows, suite.search.repeats, suite.split_seed)
    if not splits or not reads_labels:
        factor = factors[(len(factors) - 1) // 2]
        cause = f"{source.name} has no validation labels for the search"
        if splits:
            cause = (
                f"A fraction of the labels of {source.name}, or of its cohort, gets no search on all of them"
            )
        return Tuned(
            _scaled(entrant.config, factor), notes=(f"{cause}; rates are {factor:g} times the recipe's.",)
        )
    # Trials leave out the validation tiles if they would learn their labels.
    splits, rows = (splits[:1], splits[0].train) if tried.method.supervised else (splits, source.rows)

    def trial(factor: float) -> float | None:
        title = f"{tried.method.name} on {source.name} (trial at rate x{factor:g})"
        config = _scaled(tried.config, factor)
        try:
            weights = pretrain(
                tried.method,
                config,
                source,
                suite,
                hardware,
                suite.split_seed,
                title=f"Pretraining {title}",
                length=suite.search.length,
                rows=rows,
            )
        except Diverged:
            note(f"Pretraining {title}: diverged")
            return None
        values = features(weights, source, hardware, title, source.rows)
        scores = probe(values, source, splits, suite.probe.cs, hardware, title).scores
        if scores.feature_spread < COLLAPSED_BELOW:
            return None
        return fmean(repeat.validation or 0 for repeat in scores.repeats)

    scores = [trial(factor) for factor in factors]
    factor = factors[int(np.argmax([-1 if score is None else score for score in scores]))]
    search = RateSearch(method=tried.method.name, factors=tuple(factors), scores=tuple(scores), chosen=factor)
    borrowed = f"{name} has the learning rate that the search chose for {tried.method.name}."
    return Tuned(_scaled(entrant.config, factor), search, (borrowed,) * (tried.method.name != name))


def _scaled(config: Settings, factor: float) -> Settings:
    return config.model_copy(update={RATE: getattr(config, RATE) * factor})
