"""Progress bars and notices, on standard error. Bars draw only on a terminal and vanish when done."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

T = TypeVar("T")


def say(message: str) -> None:
    """Tell the user of a change to their run. It is a warning so that it shows with logging left unset."""
    logging.getLogger("vocabx_hf").warning("vocabx: %s", message)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar, and yield the function that says how much of `total` is done."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(description, total=total)
        yield lambda done: progress.update(task, completed=done)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with bar(description, total) as show:
        for n_done, item in enumerate(items):
            if n_done < 1000 or n_done % 64 == 0:  # An update costs more than a short row does.
                show(n_done)
            yield item
