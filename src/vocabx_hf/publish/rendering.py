"""Write a folder's report in all its forms: JSON, the list of tokens, the page, the plots and the card.

The card is our part of README.md. What the user wrote there stays.
"""

import base64
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import PAGE_FILE, UNTRAINED_KEY, has_adapter
from vocabx_hf.folders.writing import atomic_folder, atomic_write
from vocabx_hf.publish import outline, plots
from vocabx_hf.publish.tables import Quoted, verdict_sentence
from vocabx_hf.publish.verify import quantisation_of
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, printable
from vocabx_hf.tokenizer.loading import reads_images, repo_config
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY

# A full stop is safe unless it may make a link.
_ACTIVE = re.compile(r"[^\w ,/.-]|_|-(?=-)|(?<=www)\.")
_START = "<!-- vocabx: this part is rewritten at each save -->"
_END = "<!-- vocabx: end -->"
_OURS = re.compile(f"{re.escape(_START)}.*{re.escape(_END)}", re.DOTALL)
_METRICS = {"exact_match": "Exact match", "valid_json": "Valid JSON", "bits_per_byte": "Bits per byte"}
_EVALUATION_DATA = "vocabx-evaluation-rows"
_PEFT_FOOTER = re.compile(r"\A\s*### Framework versions(\s*- PEFT \S+)+")

FolderKind = Literal["tokenizer", "adapter", "untrained", "model"]


def update_report(report: Report, folder: Path, tags: Iterable[str] = ()) -> None:
    """`write_report` for a folder that is in use: no file changes until all of them are written."""
    with atomic_folder(folder, outdated=()) as draft:
        write_report(report, draft, tags, like=folder)


def write_report(report: Report, folder: Path, tags: Iterable[str] = (), like: Path | None = None) -> None:
    """`like` holds the model that the card is about, if `folder` does not."""
    tables = outline.tables(report)
    drawn = {table.plot: plots.draw(report, table.plot) for table in tables if table.plot}
    kind = folder_kind(like or folder)
    has_images = reads_images(str(like or folder))
    context = {
        "report": report,
        "tables": tables,
        "plots": drawn,
        "kind": kind,
        "reads_images": has_images,
        "quantisation": quantisation_of(like or folder),
        "has_model": kind in ("model", "untrained"),
        "is_control": report.options.get("method") == CONTROL,
        "verdict": report.evaluation and verdict_sentence(report.evaluation),
        "fault": outline.fault_of(report),
        "headlines": outline.headlines(report),
        "limits": outline.LIMITS,
        "example_lines": outline.example_lines(report),
        "example_caption": outline.example_caption(report),
    }
    report.save(folder)
    for name, svg in drawn.items():
        atomic_write(folder / f"vocabx_{name}.svg", svg)
    atomic_write(folder / PAGE_FILE, _template("page.html.jinja").render(context))
    card = _template("card.md.jinja").render(context)
    write_card(folder / "README.md", card, report, kind, tags, has_images)


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("vocabx_hf.publish"),
        autoescape=".html" in name,
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=StrictUndefined,
    )
    environment.tests["quoted"] = lambda cell: isinstance(cell, Quoted)
    environment.filters |= {
        "base64": lambda text: base64.b64encode(text.encode()).decode(),
        "printable": printable,
        "plain": _plain,
        "code": _code,
    }
    return environment.get_template(name)


def _plain(text: str) -> str:
    """Text that Markdown, HTML, maths and templates all leave alone: what they would act on becomes an entity."""
    return _ACTIVE.sub(lambda match: f"&#{ord(match[0])};", text)


def _code(text: str) -> str:
    """A code span, where the text cannot end it or the table's cell. That keeps the raw card readable."""
    if not text.strip() or re.search(r"[`|<$]|\{[{%]", text):
        return f"<code>{_plain(text)}</code>"
    # Markdown takes one space off each end, if both have one.
    return f"` {text} `" if text[0] == text[-1] == " " else f"`{text}`"


def folder_kind(folder: Path) -> FolderKind:
    if config := repo_config(str(folder), "config.json"):
        return "untrained" if UNTRAINED_KEY in config.get(MANIFEST_KEY, {}) else "model"
    return "adapter" if has_adapter(folder) else "tokenizer"


def is_current(path: Path) -> bool:
    """Whether a card has our part, and nothing of what PEFT writes that the Hub would reject."""
    card = read_card(path)
    has_rejected_tag = any(tag.startswith("base_model:") for tag in card.data.get("tags") or ())
    return bool(_OURS.search(card.text)) and not has_rejected_tag


def read_card(path: Path) -> ModelCard:
    try:
        return ModelCard(path.read_text(encoding="utf-8-sig") if path.exists() else "---\n{}\n---\n")
    except Exception as error:  # YAML, encoding and schema errors share no base class.
        raise VocabXError(f"{path} cannot be read as a model card ({first_line(error)}). Mend or remove it.") from error


def write_card(
    path: Path, body: str, report: Report, kind: FolderKind, tags: Iterable[str], reads_images: bool
) -> None:
    card = read_card(path)
    ours = f"{_START}\n{body}{_END}"
    # PEFT leaves the Hub's blank form beside an adapter.
    written = _PEFT_FOOTER.sub("", card.text.replace(ModelCard.from_template(ModelCardData()).text.strip(), ""))
    text, n_replaced = _OURS.subn(lambda _: ours, written.strip())
    if not n_replaced:
        text = f"{text}\n\n{ours}".lstrip()

    defaults = {"library_name": "transformers", **report.base["licence"]}
    if kind != "tokenizer":
        defaults["pipeline_tag"] = "image-text-to-text" if reads_images else "text-generation"
    if report.base["on_hub"]:
        defaults["base_model"] = report.base["name"]
    card_data = cast(ModelCardData, card.data)
    found = card_data.to_dict()
    found.pop("model-index", None)
    # PEFT and TRL name the base as it was loaded, and the Hub rejects a path.
    found_tags = found.get("tags", ())
    was_generated = any(tag.startswith("base_model:") or tag == "generated_from_trainer" for tag in found_tags)
    if was_generated or not _is_hub_id(found.get("base_model")):
        found.pop("base_model", None)
    found["tags"] = [tag for tag in found_tags if not tag.startswith("base_model:")]
    if kind == "adapter" or found.get("library_name") == "peft":
        found["library_name"] = "peft" if kind == "adapter" else "transformers"
    data = ModelCardData(**(defaults | found))
    data.tags = sorted({"vocabx", *tags, *(data.tags or ())})
    results = [result for result in card_data.eval_results or () if result.dataset_type != _EVALUATION_DATA]
    if results := results + _results(report):
        data.eval_results = results
        data.model_name = card_data.model_name or f"{report.base['name'].rpartition('/')[2]}-vocabx"
    atomic_write(path, str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}\n")))


def _is_hub_id(name: Any) -> bool:
    return not isinstance(name, str) or (bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists())


def _results(report: Report) -> list[EvalResult]:
    quality: Mapping[str, Any] = report.quality or {}
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type=_EVALUATION_DATA,
            dataset_name=quality["data"],
            metric_type=metric,
            metric_name=name,
            metric_value=quality[metric],
        )
        for metric, name in _METRICS.items()
        if quality.get(metric) is not None
    ]
