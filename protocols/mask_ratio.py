"""The paper's sweep of the mask ratio."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from bench import Cell, Protocol, Settings, Study, Sweep, register


@register("mask-ratio")
class MaskRatio(Protocol):
    """Pretrain at each mask ratio, then probe and fine-tune. The untrained floors are the reference lines."""

    version = 2
    default_evaluations = ("probe", "finetune")
    sweep = Sweep(across="mask_ratio", shares=True)

    class Config(Settings):
        ratios: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=1)] = tuple(
            tenths / 10 for tenths in range(1, 10)
        )

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        if study.is_floor:
            for model, target in study.pairs():
                for evaluation in study.evaluate(model, target):
                    yield study.record(model, target, evaluation, {"mask_ratio": None})
            return
        if not study.trains_with("mask_ratio"):
            study.skip("It is not pretrained here with a setting mask_ratio.")
            return
        for source in study.sources:
            models = {}
            for ratio in sorted(set(self.config.ratios)):
                model = models[f"{100 * ratio:g}%"] = study.pretrain(source, mask_ratio=ratio)
                for target in study.targets:
                    for evaluation in study.evaluate(model, target):
                        yield study.record(model, target, evaluation, {"mask_ratio": ratio})
            study.show_reconstructions(models)
