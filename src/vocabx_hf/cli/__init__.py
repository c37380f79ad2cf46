"""The `vocabx` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf import __version__
from vocabx_hf.cli import demo
from vocabx_hf.cli.learning import analyze, build, compare
from vocabx_hf.cli.measuring import bench, evaluate
from vocabx_hf.cli.publishing import export, push, repair, verify
from vocabx_hf.cli.training import adapt, distill, sft
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.progress import stage

app = typer.Typer(
    help="Learn a vocabulary from your task's data and swap it into a model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


for command in (demo.demo, analyze, build, adapt, distill, evaluate, compare, bench, verify, repair, export, push):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)(sft)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    warnings.simplefilter("ignore", FutureWarning)  # These are for us, and the command's users cannot act on them.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has arrows, or the users' alphabet.
        sys.stdout.reconfigure(errors="replace")
    if sys.argv[1:2] in (["analyze"], ["build"], ["compare"]):
        # A vocabulary is millions of small objects with no cycles. Scanning them, then and at exit, takes seconds.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
        # These commands touch no weights, but transformers would spend seconds on importing torch if it found it.
        if Path(getattr(sys.modules["__main__"], "__file__", "")).stem == "vocabx":  # Not in another's process.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        with stage(f"vocabx {' '.join(sys.argv[1:2])}"):
            app()
    except Exception as error:
        advice = _advice_on(error)
        if advice is None:
            raise
        print(f"Error: {advice}", file=sys.stderr)
        sys.exit(2)


def _advice_on(error: Exception) -> str | None:
    """None for an error that a user cannot put right. Torch and the Rust libraries each raise kinds of their own."""
    if isinstance(error, (VocabXError, OSError)):
        return str(error)
    if isinstance(error, MemoryError):
        return "Memory ran out. Split the longest examples, or use a part of the data."
    if type(error).__name__ == "OutOfMemoryError":
        return "The GPU's memory ran out. Lower --batch-size or --max-length, or train with --lora-rank 16."
    if re.search(r"No space left|File too large|quota exceeded", str(error)):
        return f"The disk is full ({first_line(error)}). Free some room, and run the same command again."
    return None
