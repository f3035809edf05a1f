"""The paper's comparison with and without stain normalisation."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from bench import Cell, Protocol, Settings, Study, Sweep, register


@register("stain")
class Stain(Protocol):
    """Pretrain and classify on plain tiles, and again on stain-normalised ones."""

    version = 2
    sweep = Sweep(across="normalisation", baseline="none")

    class Config(Settings):
        normalisations: Annotated[tuple[Literal["macenko", "reinhard"], ...], Field(min_length=1)] = (
            "macenko",
        )

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        if study.has_own_stain:
            study.skip("It normalises every tile itself, so it has no score on plain ones.")
            return
        for normalisation in (None, *dict.fromkeys(self.config.normalisations)):
            stained = study.stained(normalisation)
            for model, target in stained.pairs():
                for evaluation in stained.evaluate(model, target):
                    yield stained.record(
                        model, target, evaluation, {"normalisation": normalisation or "none"}
                    )
