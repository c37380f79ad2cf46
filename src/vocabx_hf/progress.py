"""Progress and notices, on standard error: a bar on a terminal, and otherwise a plain line twice a minute."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from vocabx_hf.errors import first_line

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30.0


def warn(message: str) -> None:
    """Tell the user something about their run. It is logged as a warning so that it shows with logging left unset."""
    logging.getLogger("vocabx_hf").warning("vocabx: %s", message)


@contextmanager
def optional(consequence: str) -> Iterator[None]:
    """For a step that must not cost a trained model. Any error in it becomes a warning."""
    try:
        yield
    except Exception as error:
        warn(f"{consequence}: {first_line(error)}.")


@dataclass(eq=False)
class _Stage:
    description: str
    total: float | None = None
    done: float = 0
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        share = f"{self.done / self.total:.0%} done" if self.total else "still going"
        return f"{self.description}: {share} after {timedelta(seconds=round(time.monotonic() - self.start))}."


_stages: list[_Stage] = []


@contextmanager
def stage(description: str, total: float | None = None) -> Iterator[_Stage]:
    """Name the work in hand. Without a terminal, the outermost stage logs how the innermost is doing."""
    current = _Stage(description, total)
    finished = threading.Event()

    def log_lines() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            warn(str([current, *_stages][-1]))

    if not _stages and not Console(stderr=True).is_terminal:
        threading.Thread(target=log_lines, daemon=True).start()
    _stages.append(current)
    try:
        yield current
    finally:
        finished.set()
        _stages.remove(current)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """A stage with a bar. Yields the function that says how much of `total` is done."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    shown = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with stage(description, total) as current, shown:
        task = shown.add_task(description, total=total)

        def show(done: float) -> None:
            current.done = done
            shown.update(task, completed=done)

        yield show


@contextmanager
def counter(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A stage with a bar. Yields the function that says how many more are done."""
    n_done = 0

    def advance(n_more: int) -> None:
        nonlocal n_done
        n_done = min(n_done + n_more, total)  # Work that is tried again counts twice.
        show(n_done)

    with bar(description, total) as show:
        yield advance


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with bar(description, total) as show:
        for n_done, item in enumerate(items):
            if n_done < 1000 or n_done % 64 == 0:  # An update costs more than a short example does.
                show(n_done)
            yield item
