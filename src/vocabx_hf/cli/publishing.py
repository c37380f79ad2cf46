"""The commands for a finished folder: `verify`, `repair`, `export` and `push`."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from vocabx_hf.cli.flags import AsJson, DataReader, takes_data_reader
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.registry import EXPORT_FORMATS


def verify(folder: Annotated[Path, Argument(help="A folder that vocabx wrote.")], as_json: AsJson = False) -> None:
    """Reload a folder through the stock loaders and check its invariants. Exits 1 if any fails."""
    from vocabx_hf.publish.verify import verify_folder

    outcomes = verify_folder(folder)
    sound = not any(outcome.faults for outcome in outcomes)
    if as_json:
        print(json.dumps({"ok": sound, "invariants": [asdict(outcome) for outcome in outcomes]}, indent=2))
    else:
        for outcome in outcomes:
            verdict = "FAIL" if outcome.faults else "ok" if outcome.applies else "n/a"
            print(f"{verdict:4}  {outcome.number}. {outcome.invariant}", *outcome.faults, sep="\n         ")
    if not sound:
        raise Exit(1)


def repair(
    folder: Annotated[Path, Argument(help="A model that another tool saved.")],
    source: Annotated[str, Option("--from", help="The adapted folder or Hub repo that it began as.")],
) -> None:
    """Give a model that another tool saved its tokenizer files and its report back, and verify it."""
    with needs_train_extra("`vocabx repair`"):
        from vocabx_hf.publish.repair import repair_folder

        repair_folder(folder, source)
    print(f"{folder} is sound.", file=sys.stderr)


@takes_data_reader
def export(
    reader: DataReader,
    folder: Annotated[Path, Argument(help="A folder that vocabx wrote.")],
    format: Annotated[str, Option(help=f"One of: {', '.join(EXPORT_FORMATS)}.")],
    output: Annotated[Path, Option("--output", "-o", help="The file or folder to write.")],
    base: Annotated[str | None, Option(help="An adapter's base model, if not the one that it names.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is there.")] = False,
    dtype: Annotated[str | None, Option(help="For gguf: f16 (the default) or q8_0.")] = None,
    data: Annotated[str | None, Option(help="For gguf: examples whose prompts must keep their ids.")] = None,
    allow_mismatch: Annotated[
        bool, Option("--allow-mismatch", help="For gguf: write the file even if some do not.")
    ] = False,
) -> None:
    """Write a trained model in another form."""
    if format not in EXPORT_FORMATS:
        raise VocabXError(f"{format!r} is not a known format. Choose from: {', '.join(EXPORT_FORMATS)}.")
    if not folder.is_dir():
        raise VocabXError(f"{folder} is not a folder. Name one that vocabx wrote.")
    if format != "gguf" and (dtype or data or allow_mismatch):
        raise VocabXError("--dtype, --data and --allow-mismatch are for --format gguf. Leave them out.")
    with needs_train_extra(f"`vocabx export --format {format}`"):
        from vocabx_hf.exporters import ExportRequest

        exporter = import_module(f"vocabx_hf.exporters.{EXPORT_FORMATS[format]}")
        exporter.export(ExportRequest(folder, output, base, overwrite, dtype, data, allow_mismatch, reader.settings))
    print(f"Wrote {output}", file=sys.stderr)


def push(
    folder: Annotated[Path, Argument(help="A folder that vocabx wrote.")],
    repo_id: Annotated[str, Argument(help="NAME or OWNER/NAME on the Hub.")],
    public: Annotated[bool, Option("--public/--private", help="Who can see a new repo.")] = False,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
    allow_worse: Annotated[
        bool, Option("--allow-worse", "--force", help="Push even a model that was judged worse than its control.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Verify a folder, then publish its model, tokenizer and report in one commit."""
    from vocabx_hf.publish.hub import push_folder

    address = push_folder(folder, repo_id, private=not public, revision=revision, allow_worse=allow_worse).commit_url
    print(json.dumps({"commit": address}) if as_json else f"Pushed {address}")
