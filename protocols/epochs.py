"""Beyond the paper: how the score grows during one pretraining."""

from collections.abc import Iterator, Sequence

from pydantic import NonNegativeInt

from bench import Cell, Protocol, Settings, Study, Sweep, register


@register("epochs")
class Epochs(Protocol):
    """Classify each target with snapshots of one pretraining. The floors are the reference lines."""

    version = 2
    sweep = Sweep(across="epoch")

    class Config(Settings):
        epochs: tuple[NonNegativeInt, ...] = ()
        """By default 0, the powers of two, and the last."""

    config: Config

    def run(self, study: Study) -> Iterator[Cell]:
        doublings = (2**power for power in range(study.epochs.bit_length()))
        epochs = self.config.epochs or (0, *doublings, study.epochs)
        for source in study.sources:
            if source is None and not study.is_floor:
                study.skip("It is not pretrained here.")
                return
            models = study.snapshots(source, epochs) if source else {None: study.pretrain(None)}
            for epoch, model in models.items():
                for target in study.targets:
                    for evaluation in study.evaluate(model, target):
                        yield study.record(model, target, evaluation, {"epoch": epoch})

    def notes(self) -> Sequence[str]:
        return ["A snapshot is part-way through the whole run's schedule, so a shorter run may score higher."]
