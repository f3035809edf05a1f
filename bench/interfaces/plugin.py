"""What methods, datasets and protocols have in common."""

from pathlib import Path
from typing import ClassVar, Self


class Plugin:
    name: ClassVar[str]
    """Set by `@register`."""
    on_request: ClassVar[bool] = False
    """It is no part of `all`, as befits a large download."""
    member_path: ClassVar[Path | None] = None
    """In a family, the file or folder that its name ends in. The name shows only as much as records may."""
    typed_name: ClassVar[str | None] = None
    """With that path in full."""

    @classmethod
    def summary(cls) -> str:
        """The first line of the docstring, as `bench list` shows it."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def argument(cls) -> str:
        """In a family, what follows the colon of the name."""
        return cls.name.partition(":")[2]

    @classmethod
    def path_in(cls, argument: str) -> str:
        """The end of a family's argument, if that is a path."""
        return ""

    @classmethod
    def member(cls, name: str, path: Path | None = None, typed_name: str | None = None) -> type[Self]:
        body = {"name": name, "member_path": path, "typed_name": typed_name, "__module__": cls.__module__}
        return type(cls.__name__, (cls,), body)
