"""The paper's main experiment."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PositiveFloat

from bench import Protocol, Record, Settings, Study, register
from bench.evaluation.probe import CS


@register("transfer")
class Transfer(Protocol):
    """Pretrain on each source, then fit a linear probe on each target."""

    version = 1

    class Config(Settings):
        cs: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = CS
        """Inverse penalties, of which validation picks one in each repeat."""

    config: Config

    def run(self, study: Study) -> Iterator[Record]:
        for source in study.sources:
            model = study.pretrain(source)
            for target in study.targets:
                evaluation = study.probe(model, target, self.config.cs)
                yield study.record(model, target, evaluation, setting={"evaluation": "probe"})
