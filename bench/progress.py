"""Notes and progress, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
SECONDS_BETWEEN_LOG_LINES = 30


def note(text: str) -> None:
    console.print(text, soft_wrap=True)


@contextmanager
def progress(title: str, total: int, done: int = 0, *, quiet: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1, status=None)`. A terminal gets a bar, a log file a line now and then."""
    if quiet:
        yield lambda steps=1, status=None: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    task_id = bar.add_task(title, total=total, completed=done, status="")
    task = bar.tasks[0]
    started = logged = time.monotonic()

    def advance(steps: int = 1, status: str | None = None) -> None:
        nonlocal logged
        bar.update(task_id, advance=steps, status=status or task.fields["status"])
        if not console.is_terminal and time.monotonic() - logged > SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            left = timedelta(seconds=round(task.time_remaining or 0))
            note(f"{title}: {task.percentage:.0f}%, {left} left {task.fields['status']}".rstrip())

    with bar if console.is_terminal else nullcontext():
        yield advance
    note(f"{title}: done in {time.monotonic() - started:.0f} s {task.fields['status']}".rstrip())
