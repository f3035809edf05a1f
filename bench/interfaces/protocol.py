"""The Protocol interface."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings

if TYPE_CHECKING:
    from bench import Record, Study


class Protocol(Plugin):
    """An experiment on one method at a time, made of cached steps."""

    class Config(Settings):
        pass

    version: ClassVar[int]
    """Raise it with any change that can move a score. Each version has its own board."""

    def __init__(self, config: Settings) -> None:
        self.config = config

    def run(self, study: "Study") -> Iterator["Record"]:
        raise NotImplementedError(f"{type(self).__name__} needs run()")
