"""Mistakes that the user can mend."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches


class BenchError(Exception):
    """Its message gives the cause and a hint. The command line prints it and exits with 2."""


class Undecided(BenchError):
    """Data can be read in several ways. A choice is some options or another path, with what it would mean."""

    def __init__(self, cause: str, choices: Mapping[str, str], hint: str = "") -> None:
        self.cause, self.choices, self.hint = cause, choices, hint
        super().__init__(self.proposing(str))

    def proposing(self, command: Callable[[str], str]) -> str:
        lines = [f"  {command(choice)}  # {meaning}" for choice, meaning in self.choices.items()]
        lead = "Add it with one of:" if len(lines) > 1 else "Add it with:"
        return "\n".join(filter(None, [f"{self.cause} {lead}", *lines, self.hint]))


class Unavailable(BenchError):
    """A download or an optional package is out of reach. Under `--method all`, the method is skipped."""


class ImportFailed(BenchError):
    """A plug-in's file raised an error."""


class Diverged(Exception):
    """A loss or a weight is no longer finite."""


class Skipped(Exception):
    """A step does not apply to this method. Its message says why."""


EXPECTED = (BenchError, Diverged, OSError)
"""Failures whose message says it all, without a traceback."""


def unknown(what: str, name: str, known: Iterable[str]) -> BenchError:
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return BenchError(f"Unknown {what} '{name}'.{hint} Choose from: {', '.join(choices) or 'nothing'}.")


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
