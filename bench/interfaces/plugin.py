"""What methods, datasets and protocols have in common."""

from typing import ClassVar


class Plugin:
    name: ClassVar[str]
    """Set by `@register`."""

    @classmethod
    def summary(cls) -> str:
        """The first line of the docstring, as `bench list` shows it."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def argument(cls) -> str:
        """In a family, what follows the colon of the name."""
        return cls.name.partition(":")[2]
