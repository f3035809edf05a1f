"""What the protocols that perturb test tiles have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from bench import Cell, Protocol, Study, Sweep
from bench.transforms.perturbation import Perturbation


class Robustness(Protocol):
    """The probe is fitted on clean tiles, and tested on each of the config's `kinds` at each severity."""

    evaluations = ("probe",)
    sweep = Sweep(across="severity", within="kind", baseline=0)
    levels: ClassVar[Mapping[str, tuple[type[Perturbation], str, Sequence[float]]]]
    """By kind: its perturbation, what its amount means, and the amount at each severity."""
    config: Any

    def run(self, study: Study) -> Iterator[Cell]:
        for model, target in study.pairs():
            yield study.record(model, target, study.probe(model, target), {"kind": None, "severity": 0})
            for kind in dict.fromkeys(self.config.kinds):
                perturbation, _, amounts = self.levels[kind]
                for severity, amount in enumerate(amounts, start=1):
                    evaluation = study.probe(model, target, under=perturbation(amount=amount))
                    yield study.record(model, target, evaluation, {"kind": kind, "severity": severity})

    def notes(self) -> Sequence[str]:
        kinds = (
            f"{kind}, {meaning} {' / '.join(f'{amount:g}' for amount in amounts)}"
            for kind, (_, meaning, amounts) in self.levels.items()
            if kind in self.config.kinds
        )
        return [f"Severities 1 / 2 / 3 (0 is clean): {'; '.join(kinds)}."]
