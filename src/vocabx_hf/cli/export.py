import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import DataReader, takes_data_reader
from vocabx_hf.errors import VocabXError, needs_train_extra
from vocabx_hf.exporters import ExportRequest
from vocabx_hf.registry import EXPORT_FORMATS


@takes_data_reader(split="test")
def export(
    reader: DataReader,
    folder: Annotated[Path, typer.Argument(help="A folder that vocabx wrote.")],
    format: Annotated[str, typer.Option(help=f"One of: {', '.join(EXPORT_FORMATS)}.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file or folder to write.")],
    base: Annotated[str | None, typer.Option(help="An adapter's base model, if not the one that it names.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")] = False,
    dtype: Annotated[str | None, typer.Option(help="For gguf: f16 (the default) or q8_0.")] = None,
    data: Annotated[str | None, typer.Option(help="For gguf: examples whose prompts must keep their ids.")] = None,
    allow_mismatch: Annotated[
        bool, typer.Option("--allow-mismatch", help="For gguf: write the file even if some do not.")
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
        exporter = import_module(f"vocabx_hf.exporters.{EXPORT_FORMATS[format]}")
        exporter.export(ExportRequest(folder, output, base, overwrite, dtype, data, allow_mismatch, reader.settings))
    print(f"Wrote {output}", file=sys.stderr)
