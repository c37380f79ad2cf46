"""The flags that several commands share, made from the options' one definition."""

import functools
import inspect
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.prices import Prices
from vocabx_hf.progress import warn
from vocabx_hf.registry import CONTROL, METHODS
from vocabx_hf.report.forecast import DEFAULT_GPU, GPUS, OWN_GPU, USUAL_CONCURRENCY, Gpu, Roofline, gpu_named

Output = Annotated[Path, Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a trained model, or write among other files.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
LearningRate = Annotated[float | None, Option(help="Default: by the model's size.")]
BatchSize = Annotated[int, Option(min=1, help="The examples in one step.")]
MaxLength = Annotated[int, Option(min=2, help="The most tokens in one example.")]
LoraRank = Annotated[int, Option(min=0, help="0 trains every weight.")]
Margin = Annotated[float, Option(min=0, help="The loss that is acceptable, in points.")]
MetricName = Annotated[
    str | None,
    Option(help="A Hugging Face `evaluate` module, or package.module:function. Default: what fits the answers."),
]
QuoteExamples = Annotated[
    bool, Option("--quote-examples", help="Show in the report where the models disagree. Reports get published.")
]

_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("max_subwords", "max_macros", "min_examples", "min_exposure", "seed"), int),
    **dict.fromkeys(("exclude", "disabled_rules", "disabled_steps"), list[str]),
    "learn_prompts": bool,
}
_FORECAST_PRICES = re.compile(r"forecast(?::([1-9]\d*))?")
_NO_SHAPE = "does not give the model's sizes, which a forecast needs. Name a base model that has its config.json."
_REQUIRED = inspect.Parameter.empty
Command = Callable[..., None]
_Flag = tuple[str, Any, Any, str]
"""(name, type, default, help)"""
_DATA_FLAGS: list[_Flag] = [
    ("text_column", str | None, None, "The column that holds plain text."),
    ("messages_column", str | None, None, "The column that holds whole chats."),
    ("prompt_column", str | None, None, "The column that holds prompts."),
    ("completion_column", str | None, None, "The column that holds answers."),
    ("chat", bool, False, "Put each prompt and its answer through the model's chat template."),
    ("whole_files", bool, False, "Read each .txt file as one example, and not one a line."),
    ("encoding", str | None, None, "The encoding of text files, such as cp1251. Default: Unicode."),
    ("data_config", str | None, None, "The config of a Hub data set."),
    ("skip_bad_rows", bool, False, "Count examples that cannot be read, and go on without them."),
]
_SPLIT_HELP = "The split of a Hub or saved data set."


def _option_flag(name: str) -> _Flag:
    """An option's help is its entry in the docstring of `VocabXConfig`."""
    entry = re.search(rf"(?m)^( +){name}: (.*(?:\n\1 .*)*)", VocabXConfig.__doc__ or "")
    kind = _OPTION_TYPES.get(name, str)
    words = " ".join(entry[2].split()) if entry else ""
    if name == "method":
        words += f" The methods: {', '.join(METHODS)}."
    return name, kind | None, None, f"{words} May repeat." if kind == list[str] else words


_BUILD_FLAGS: list[_Flag] = [
    ("model", str, _REQUIRED, "A Hub id or a folder."),
    ("data", str, _REQUIRED, "A file, a folder, a glob, or a Hub data set."),
    ("eval_data", str | None, None, "Examples to report on. Default: 2% of the data, or up to a fifth of a little."),
    *(_option_flag(option.name) for option in fields(VocabXConfig)),
    ("chat_template", Path | None, None, "A Jinja file to use in place of the tokenizer's template."),
    ("example", str | None, None, "A text for the report to show, split both ways."),
    ("gpu", str | None, None, f"For the forecast: {', '.join(GPUS)}, or {OWN_GPU}. Default: {DEFAULT_GPU}."),
    ("price_per_hour", float | None, None, "What the GPU costs, for the forecast in money."),
    ("requests_per_day", int | None, None, "Your traffic, for the forecast in money."),
    *_DATA_FLAGS,
    ("split", str, "train", _SPLIT_HELP),
    ("eval_split", str, "test", "The split of such a data set given as --eval-data."),
]


class DataReader:
    """Reads data as the flags say."""

    def __init__(self, flags: dict[str, Any]) -> None:
        roles = ("text", "messages", "prompt", "completion")
        columns = {role: column for role in roles if (column := flags[f"{role}_column"])}
        if set(columns) not in (set(), {"text"}, {"messages"}, {"prompt"}, {"prompt", "completion"}):
            raise VocabXError(
                "Give --text-column alone, --messages-column alone, or --prompt-column and --completion-column."
            )
        if flags["chat"] and "text" in columns:
            raise VocabXError("--chat needs a prompt and an answer. Give --prompt-column and --completion-column.")
        self.settings = {name: flags[name] for name in ("split", "skip_bad_rows", "encoding", "chat", "whole_files")}
        self.settings |= {"columns": columns, "config": flags["data_config"], "said": set()}

    def source(self, name: str, **settings: Any) -> Any:
        """A `Source`, which reads when it is iterated."""
        from vocabx_hf.corpus.reading.sources import Source

        return Source(name, **(self.settings | settings))

    def read(self, name: str) -> list[Any]:
        source = self.source(name)
        examples = list(source)
        if source.n_skipped:
            warn(f"examples that could not be read, and were skipped: {source.n_skipped:,}.")
        return examples


@dataclass
class BuildRequest:
    """A vocabulary to learn, as the flags describe it."""

    model: str
    data: Any
    eval_data: Any
    config: VocabXConfig
    named: frozenset[str]
    """The options that were given."""
    chat_template: str | None
    example: str | None
    deployment: dict[str, Any] = field(default_factory=dict)
    """What the flags change of the forecast's assumptions."""
    may_be_adapted: bool = False

    def learner(self, config: VocabXConfig | None = None) -> Any:
        from vocabx_hf.vocabulary.learner import Learner

        return Learner(self.base, config or self.config)

    def renderer(self) -> Any:
        from vocabx_hf.corpus.rendering.render import Renderer

        return Renderer(self.base.tokenizer)

    @functools.cached_property
    def base(self) -> Any:
        from vocabx_hf.vocabulary.learner import BaseModel

        load = BaseModel.to_train if self.may_be_adapted else BaseModel.load
        return load(self.model, self.chat_template)

    def learn(self, examples: Any = None, eval_examples: Any = None, config: VocabXConfig | None = None) -> Any:
        """A `Vocabulary`. The arguments stand in for the sources and the options."""
        from vocabx_hf.corpus.rendering.render import image_tokens_per_example
        from vocabx_hf.tokenizer.loading import load_processor, reads_images
        from vocabx_hf.vocabulary.trainer import learn_vocabulary

        learner = self.learner(config)
        examples = self.data if examples is None else examples
        n_image_tokens = 0.0
        if reads_images(self.model) and any(example.images for example in islice(examples, 100)):
            n_image_tokens = image_tokens_per_example(load_processor(self.model), examples)
        eval_examples = eval_examples or self.eval_data
        vocabulary = learn_vocabulary(learner, examples, eval_examples, self.example, n_image_tokens=n_image_tokens)
        self.add_to_report(vocabulary.report)
        return vocabulary

    def add_to_report(self, report: Any) -> None:
        """Add the count of skipped examples, and what the flags say of the deployment."""
        if self.n_skipped:
            report.data["skipped"] = self.n_skipped
            report.warnings.append(self.skipped_warning)
        if not self.deployment or report.options["method"] == CONTROL:
            return
        if not report.deployment:
            raise VocabXError(f"{self.model} {_NO_SHAPE}")
        report.deployment |= self.deployment
        if "assistant" not in report.tokens["fields"]:
            report.warnings.append("Plain text has no requests and answers, so there is no forecast.")
        elif not report.forecast:
            report.warnings.append(
                "The model and one request do not fit in that GPU's memory in 16 bits, so there is no forecast. Name "
                "a larger one, or give the figures of several together."
            )

    @property
    def n_skipped(self) -> int:
        return sum(source.n_skipped for source in (self.data, self.eval_data) if source)

    @property
    def skipped_warning(self) -> str:
        return f"Examples that could not be read, and were skipped: {self.n_skipped:,}."


def takes_build_request(command: Command) -> Command:
    """Give a command the shared flags in place of its first parameter, a `BuildRequest`."""
    return _with_flags(command, _BUILD_FLAGS, _request)


def takes_data_reader(command: Command) -> Command:
    """Give a command the flags for reading test data in place of its first parameter, a `DataReader`."""
    return _with_flags(command, [*_DATA_FLAGS, ("split", str, "test", _SPLIT_HELP)], DataReader)


def _with_flags(command: Command, flags: list[_Flag], gather: Callable[[dict[str, Any]], Any]) -> Command:
    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        command(gather({name: given.pop(name) for name, *_ in flags}), **given)

    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, Option(f"--{name.replace('_', '-')}", help=help)],
        )
        for name, kind, default, help in flags
    ]
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]]
    n_required = sum(parameter.default is _REQUIRED for parameter in shared)
    parameters = shared[:n_required] + own + shared[n_required:]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _request(flags: dict[str, Any]) -> BuildRequest:
    options = {option.name: flags[option.name] for option in fields(VocabXConfig) if flags[option.name] is not None}
    if (size := options.get("vocab_size", "").replace("_", "").replace(",", "")).isdecimal():
        options["vocab_size"] = int(size)
    forecast_prices = _FORECAST_PRICES.fullmatch(options.get("prices", ""))
    if forecast_prices:
        options["prices"] = Prices()  # Until the model's shape is known.
    elif "prices" in options:
        options["prices"] = _prices(_pairs("--prices", options["prices"]))
    if any(mark in options.get("protect", "") for mark in "={."):
        options["protect"] = _pairs("--protect", options["protect"])
    config = VocabXConfig(**options)

    reader = DataReader(flags)
    try:
        template = flags["chat_template"] and flags["chat_template"].read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise VocabXError(f"The chat template {flags['chat_template']} is not UTF-8. Save it as UTF-8.") from error
    request = BuildRequest(flags["model"], None, None, config, frozenset(options), template, flags["example"])
    request.data = reader.source(flags["data"], renderer=request.renderer)
    if flags["eval_data"] is not None:
        request.eval_data = reader.source(flags["eval_data"], renderer=request.renderer, split=flags["eval_split"])
    request.deployment = _deployment(flags)
    if forecast_prices:
        shape = request.base.shape
        if not shape:
            raise VocabXError(f"{request.model} {_NO_SHAPE}")
        roofline = Roofline(shape, _gpu(flags["gpu"] or DEFAULT_GPU), shape.n_head_rows)
        request.config = replace(config, prices=roofline.prices(int(forecast_prices[1] or USUAL_CONCURRENCY)))
    return request


def _deployment(flags: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {"gpu": _gpu(flags["gpu"])._asdict()} if flags["gpu"] else {}
    money = {name: flags[name] for name in ("price_per_hour", "requests_per_day")}
    if all(value is None for value in money.values()):
        return given
    if not all(0 < (value or 0) < math.inf for value in money.values()):
        raise VocabXError("The saving in money needs both --requests-per-day and --price-per-hour, each above 0.")
    return given | money


def _gpu(text: str) -> Gpu:
    if "=" not in text:
        return gpu_named(text)
    with suppress(TypeError, ValueError):
        figures = {name: float(figure) for name, figure in _pairs("--gpu", text).items()}
        if all(0 < figure < math.inf for figure in figures.values()):
            return Gpu("GPU", **figures)
    raise VocabXError(f"--gpu {text!r} cannot be read. Give {OWN_GPU}, each above 0. The memory may be left out.")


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
