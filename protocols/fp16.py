"""The paper's reduction of a model to 16 bits."""

from collections.abc import Iterator, Sequence

from bench import Protocol, Record, Study, register
from bench.evaluation.recipes import RoundingCheck


@register("fp16")
class HalfPrecision(Protocol):
    """Store encoder and probe in 16 bits, run them in half precision, and compare both with fp32."""

    version = 1
    evaluations = ("probe",)

    class Config(RoundingCheck):
        pass

    config: Config

    def run(self, study: Study) -> Iterator[Record]:
        for model, target in study.pairs():
            for precision, evaluation in study.in_16_bits(model, target, self.config).items():
                yield study.record(model, target, evaluation, {"precision": precision})

    def notes(self) -> Sequence[str]:
        check = self.config
        return [
            f"To pass: only finite values, {100 * check.min_agreement:g}% of predictions as in fp32, "
            f"a cosine of {check.min_cosine:g} for every tile and, except on a sample, "
            f"a change of at most {100 * check.max_score_change:g} points."
        ]
