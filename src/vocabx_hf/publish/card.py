"""Put our part into a README.md, and keep what the user wrote there."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import UNTRAINED_KEY, has_adapter
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.report import Report
from vocabx_hf.tokenizer.loading import repo_config
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY

_START, _END = "<!-- vocabx: this part is rewritten at each save -->", "<!-- vocabx: end -->"
_OURS = re.compile(f"{re.escape(_START)}.*{re.escape(_END)}", re.DOTALL)
_METRICS = {"exact_match": "Exact match", "valid_json": "Valid JSON", "bits_per_byte": "Bits per byte"}
_EVALUATION_DATA = "vocabx-evaluation-rows"
_PEFT_FOOTER = re.compile(r"\A\s*### Framework versions(\s*- PEFT \S+)+")

FolderKind = Literal["tokenizer", "adapter", "untrained", "model"]


def folder_kind(folder: Path) -> FolderKind:
    if config := repo_config(str(folder), "config.json"):
        return "untrained" if UNTRAINED_KEY in config.get(MANIFEST_KEY, {}) else "model"
    return "adapter" if has_adapter(folder) else "tokenizer"


def is_current(path: Path) -> bool:
    """Whether a card has our part, and nothing of what PEFT writes that the Hub would reject."""
    card = read_card(path)
    return bool(_OURS.search(card.text)) and not any(
        tag.startswith("base_model:") for tag in card.data.get("tags") or ()
    )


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
    theirs = card_data.to_dict()
    theirs.pop("model-index", None)
    # PEFT and TRL name the base as it was loaded, and the Hub rejects a path.
    was_generated = any(
        tag.startswith("base_model:") or tag == "generated_from_trainer" for tag in theirs.get("tags", ())
    )
    if was_generated or not _is_hub_id(theirs.get("base_model")):
        theirs.pop("base_model", None)
    theirs["tags"] = [tag for tag in theirs.get("tags", ()) if not tag.startswith("base_model:")]
    if kind == "adapter" or theirs.get("library_name") == "peft":
        theirs["library_name"] = "peft" if kind == "adapter" else "transformers"
    data = ModelCardData(**(defaults | theirs))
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
