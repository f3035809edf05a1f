"""What `bench export` wrote, as a frozen encoder."""

from collections.abc import Sequence
from pathlib import Path

from bench import BenchError, Encoder, Method, Settings, Setup, load_model, register
from bench.interfaces.method import Seen
from bench.transforms.normalisation import Normalising
from bench.weights.exposure import seen_by
from bench.weights.hub import fetch


@register("export:DIR")
class Exported(Method):
    """The encoder in a folder that `bench export` wrote, frozen. The folder's path alone will do: ./model."""

    class Config(Settings):
        adapter: Path | None = None
        """The file of the method that made it, if that is your own and its network is not plain timm."""

    config: Config
    stages = ()
    outside_data = "an export"

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        try:
            model = load_model(self.downloads(config)[0], method=config.adapter)
        except BenchError as error:
            hint = str(error).replace("--method FILE", f"--set {self.name}.adapter=FILE")
            raise BenchError(hint) from error
        about = model.about
        self.exported = model.encoder
        if about.stain:
            self.exported = Encoder(model.encoder, Normalising(about.stain, about.tile_size))
        self.exported.own_output = True  # it has been read out as its own suite said
        self.outside_data = ", ".join(about.trained_on) or "nothing"
        if about.format < 4:
            self.outside_data = about.origin.get("source") or "unknown"
        self.licence, self.made_by, self.stain = about.licence, about.method, about.stain

    @classmethod
    def path_in(cls, argument: str) -> str:
        return argument

    @classmethod
    def downloads(cls, config: Config) -> Sequence[Path]:
        names = "config.json", "model.safetensors"
        return [fetch("an export", name, folder=cls.member_path) for name in names]

    @classmethod
    def seen(cls, config: Config) -> Sequence[Seen]:
        return seen_by(cls.downloads(config)[1])

    def encoder(self) -> Encoder:
        return self.exported

    def notes(self) -> Sequence[str]:
        notes = [f"it was made by {self.made_by}"]
        if self.stain:
            notes.append(
                f"it normalises every tile itself ({self.stain}), after any normalisation of the run"
            )
        return notes
