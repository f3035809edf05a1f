"""The paper's test of robustness to fewer labels."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from bench import Cell, Protocol, Settings, Study, Sweep, register


@register("data-fraction")
class DataFraction(Protocol):
    """Classify each target from a fraction of its training labels."""

    version = 3
    sweep = Sweep(across="fraction", shares=True)

    class Config(Settings):
        fractions: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1)] = (
            0.01,
            0.1,
            0.5,
            0.8,
            1.0,
        )

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        for model, target in study.pairs():
            if study.saw_labels(model, target):
                study.skip(
                    f"It was trained on the labels of {target.name} or its cohort, and gets no cell there."
                )
                continue
            for fraction in sorted(set(self.config.fractions)):
                for evaluation in study.evaluate(model, target, fraction):
                    yield study.record(model, target, evaluation, {"fraction": fraction})
