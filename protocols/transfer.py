"""The paper's main experiment."""

from collections.abc import Iterator

from bench import Cell, Protocol, Study, register


@register("transfer")
class Transfer(Protocol):
    """Pretrain on each source, then classify each target."""

    version = 2

    def run(self, study: Study) -> Iterator[Cell]:
        for model, target in study.pairs():
            for evaluation in study.evaluate(model, target):
                yield study.record(model, target, evaluation)
