"""The Protocol interface."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings

if TYPE_CHECKING:
    from bench import Cell, Record, Study
    from bench.results.tables import Layout

Value = str | int | float | bool | None


class Sweep(Settings):
    """How a protocol's records are set side by side. It names keys of their `setting`."""

    across: str
    """Its values are a table's columns and a plot's x axis. A record with `None` is a reference line."""
    within: str | None = None
    """A curve is drawn for each of its values, and a record with `None` belongs to all."""
    baseline: Value = None
    """The value of `across` against which the others are measured."""
    shares: bool = False
    """The values of `across` are shown in percent."""


class Protocol(Plugin):
    """An experiment on one method at a time, made of cached steps."""

    class Config(Settings):
        pass

    version: ClassVar[int]
    """Raise it with any change that can move a score. Each version has its own board."""
    evaluations: ClassVar[tuple[str, ...] | None] = None
    """Those that `--eval` may ask of it, if not all."""
    default_evaluations: ClassVar[tuple[str, ...]] = ("probe",)
    sweep: ClassVar[Sweep | None] = None
    """Without one, each setting gets a table of its own."""

    def __init__(self, config: Settings) -> None:
        self.config = config

    def run(self, study: "Study") -> Iterator["Cell"]:
        """Plans its records. Nothing is computed before all protocols have."""
        raise NotImplementedError(f"{type(self).__name__} needs run()")

    def notes(self) -> Sequence[str]:
        """What its tables should say."""
        return ()

    @classmethod
    def lay_out(cls, board: Sequence["Record"]) -> "Layout | None":
        """Tables, notes and a plot in place of the ordinary ones. Only an installed protocol is asked."""
        return None
