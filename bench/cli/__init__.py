"""The command line. Each command parses, calls and prints, and imports what it needs only once it runs."""

import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from bench.allocator import keep_freed_memory
from bench.cli import data, developing, listing, maintenance, models, results, run, tile
from bench.errors import BenchError, Diverged


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is while the shell completes a word
            _require_single_values(self, ctx, args)
        _hide_the_type_of_flags(self, ctx)
        return super().parse_args(ctx, args)


def _hide_the_type_of_flags(command: Any, context: Any) -> None:
    """The help would show `<bool>`, as if they took a value."""
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for child in getattr(command, "commands", {}).values():
        _hide_the_type_of_flags(child, context)


def _require_single_values(command: Any, context: Any, arguments: Sequence[str]) -> None:
    """The parser would keep the last value of a repeated option, and drop the others."""
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and not (option.multiple or option.is_flag):
            raise BenchError(f"{option.opts[0]} takes one value, and is given {count} times. Keep one.")
    if rest and (child := getattr(command, "commands", {}).get(rest[0])):
        inner = child.context_class(child, info_name=rest[0], parent=context, resilient_parsing=True)
        _require_single_values(child, inner, rest[1:])


app = typer.Typer(
    cls=Commands,
    help="Pretrain self-supervised methods on H&E tiles and compare them fairly.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.command)
app.command("list")(listing.command)
app.add_typer(data.app, name="data")
app.command("tile")(tile.command)
app.command("export")(models.export)
app.command("embed")(models.embed)
app.command("predict")(models.predict)
app.add_typer(developing.new, name="new")
app.command("check")(developing.check)
app.command("show")(results.show)
app.command("compare")(results.compare)
app.command("errors")(results.errors)
app.add_typer(results.leaderboard, name="leaderboard")
app.add_typer(maintenance.cache, name="cache")
app.command("doctor")(maintenance.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gcmae-bench {version('gcmae-bench')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


class Stopped(BaseException):
    """Unwinds the stack, so that temporary files go and jobs are cancelled. Its argument is the signal."""


def _stop(number: int, frame: object) -> None:
    raise Stopped(number)


def _stop_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what a signal raises within a finaliser, and torch's compiler runs many of those."""
    if isinstance(lost.exc_value, Stopped):
        threading.Timer(0.05, os.kill, (os.getpid(), *lost.exc_value.args)).start()
    else:
        sys.__unraisablehook__(lost)


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers heeds it too
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # on a CPU, it misses CUDA
    if isinstance(sys.stdout, TextIOWrapper):  # a label that the console cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    # A shell has its background jobs ignore Ctrl-C.
    heeded = [
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, _stop) for number in heeded}
    hook, sys.unraisablehook = sys.unraisablehook, _stop_again
    try:
        app(arguments, prog_name="bench")
    except (BenchError, Diverged, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BenchError) else 1)
    except Stopped as stop:
        print("\nStopped. What was finished is kept: run the same command to go on.", file=sys.stderr)
        sys.exit(128 + stop.args[0])
    finally:
        sys.unraisablehook = hook
        for number, handler in before.items():
            signal.signal(number, handler)
