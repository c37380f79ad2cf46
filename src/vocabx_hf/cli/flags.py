"""The flags that `analyze`, `build`, `adapt` and `compare` share, made from the options' one definition."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from vocabx_hf.errors import VocabXError
from vocabx_hf.options import Options
from vocabx_hf.prices import Prices

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Write into a folder that vocabx did not make.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_REQUIRED = inspect.Parameter.empty
_FLAGS: list[tuple[str, Any, Any, str]] = [
    ("model", str, _REQUIRED, "A Hub id or a folder."),
    ("data", str, _REQUIRED, "A file, a folder, a glob, or a Hub data set."),
    ("eval_data", str | None, None, "Rows to report on. Default: 2% of the data."),
    *(
        (
            option.name,
            int | None if option.name.startswith(("max_", "min_", "seed")) else str | None,
            None,
            option.metadata["help"],
        )
        for option in fields(Options)
    ),
    ("chat_template", Path | None, None, "A Jinja file to use in place of the tokenizer's template."),
    ("example", str | None, None, "A text for the report to show, split both ways."),
    ("text_column", str | None, None, "The column that holds plain text."),
    ("prompt_column", str | None, None, "The column that holds prompts."),
    ("completion_column", str | None, None, "The column that holds answers."),
    ("data_config", str | None, None, "The config of a Hub data set."),
    ("split", str, "train", "The split of a Hub or saved data set to learn from."),
    ("eval_split", str, "test", "The split of such a data set given as --eval-data."),
    ("skip_bad_rows", bool, False, "Count rows that cannot be read, and go on without them."),
]


@dataclass
class Job:
    """A vocabulary to learn, as the flags describe it."""

    model: str
    data: Any
    eval_data: Any
    keywords: dict[str, Any]

    def learn(self, rows: Any = None, eval_rows: Any = None) -> tuple[Any, Any]:
        """(base tokenizer, new tokenizer). `rows` and `eval_rows` stand in for sources that have been read."""
        from vocabx_hf.vocabulary.origin import load_tokenizer
        from vocabx_hf.vocabulary.trainer import VocabXTokenizerTrainer

        base = load_tokenizer(self.model)
        new = VocabXTokenizerTrainer(base, **self.keywords).train_from_iterator(
            self.data if rows is None else rows, eval_data=self.eval_data if eval_rows is None else eval_rows
        )
        if self.n_skipped:
            new.vocabx_report.data["skipped"] = self.n_skipped
            new.vocabx_report.warnings.append(self.skipped_warning)
        return base, new

    @property
    def n_skipped(self) -> int:
        return sum(source.n_skipped for source in (self.data, self.eval_data) if source)

    @property
    def skipped_warning(self) -> str:
        return f"Rows that could not be read, and were skipped: {self.n_skipped:,}."


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags in place of its first parameter, a `Job`."""

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        command(_job({name: given.pop(name) for name, *_ in _FLAGS}), **given)

    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", help=help)],
        )
        for name, kind, default, help in _FLAGS
    ]
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]]
    parameters = shared[:2] + own + shared[2:]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _job(flags: dict[str, Any]) -> Job:
    from vocabx_hf.corpus.sources import Source

    options = {option.name: flags[option.name] for option in fields(Options) if flags[option.name] is not None}
    if (size := options.get("vocab_size", "").replace("_", "").replace(",", "")).isdecimal():
        options["vocab_size"] = int(size)
    if "prices" in options:
        options["prices"] = _prices(_pairs("--prices", options["prices"]))
    if any(mark in options.get("protect", "") for mark in "={."):
        options["protect"] = _pairs("--protect", options["protect"])
    Options.from_keywords(options)

    columns = {name: flags[f"{name}_column"] for name in ("text", "prompt", "completion") if flags[f"{name}_column"]}
    if set(columns) not in (set(), {"text"}, {"prompt", "completion"}):
        raise VocabXError("Give --text-column alone, or --prompt-column and --completion-column together.")
    data, eval_data = (
        None if name is None else Source(name, columns, flags["data_config"], split, flags["skip_bad_rows"])
        for name, split in ((flags["data"], flags["split"]), (flags["eval_data"], flags["eval_split"]))
    )
    template = flags["chat_template"] and flags["chat_template"].read_text(encoding="utf-8-sig")
    return Job(flags["model"], data, eval_data, {"chat_template": template, "example": flags["example"], **options})


def _pairs(flag: str, text: str) -> dict[str, Any]:
    """Read `a=1,b=2`, a JSON object, or a file that holds one."""
    try:
        if text.endswith(".json"):
            text = Path(text).read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return {name.strip(): value.strip() for name, value in (pair.rsplit("=", 1) for pair in text.split(","))}
    except ValueError as error:
        raise VocabXError(f"{flag} {text!r} cannot be read. Write NAME=VALUE,NAME=VALUE or a JSON object.") from error


def _prices(pairs: dict[str, Any]) -> Prices:
    try:
        return Prices(**{name: float(price) for name, price in pairs.items() if price is not None})
    except VocabXError:
        raise
    except (TypeError, ValueError) as error:
        raise VocabXError(f"--prices takes numbers for system, user, tool and assistant, not {pairs}.") from error
