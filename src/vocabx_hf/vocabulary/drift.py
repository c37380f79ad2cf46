"""Measure a vocabulary on data that it was not learnt from, and find what that data has and it lacks."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

import regex
from tokenizers import Tokenizer

from vocabx_hf.corpus.documents import Document
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.prices import Prices
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.report import Report, saving, sections, visible
from vocabx_hf.tokenizer import patterns
from vocabx_hf.tokenizer.earlier import without_subwords
from vocabx_hf.tokenizer.loading import load_tokenizer, untruncated
from vocabx_hf.tokenizer.pre_tokenizers import steps_of
from vocabx_hf.vocabulary.token_counts import TokenCounts, pair

MAX_EXAMPLES = 2_000
# A rarer key would get no token anyway.
_MIN_KEY_SHARE = 0.05
_NOTABLE_LOSS = 0.05
_N_NAMED = 10
_START = "In the new data, "
_EARLIER = " of the data that the vocabulary was learnt from"


def measure_drift(report: Report, tokenizer: FastTokenizer, examples: Iterable[Any]) -> list[str]:
    """Put the first examples' saving in `report`. Returns warnings that quote the data, which the report does not."""
    documents = list(map(Renderer(tokenizer).render, islice(examples, MAX_EXAMPLES)))
    if not documents:
        raise VocabXError("The data is empty. Pass at least one example.")
    earlier = saving(report.written_tokens)
    _measure(report, tokenizer.backend_tokenizer, documents)
    labels, keys = _without_tokens(report, tokenizer, documents)
    report.warnings = [warning for warning in report.warnings if not warning.startswith(_START)]
    advice = "Training this model on that data, with `vocabx adapt` or the callback, gives tokens to those that recur."
    quoting = []
    for kind, names in (("labels", labels), ("keys", keys)):
        if names:
            report.warnings.append(f"{_START}{kind} that have no token: {len(names):,}. {advice}")
            quoting.append(
                f"These {kind} have no token: {', '.join(names[:_N_NAMED])}{', …' * (len(names) > _N_NAMED)}."
            )
    now = saving(report.written_tokens)
    if earlier - now > _NOTABLE_LOSS:
        report.warnings.append(f"{_START}the vocabulary saves {now:.0%}, where it saved {earlier:.0%}.")
    return quoting


def is_of_new_data(report: Report) -> bool:
    """Whether `measure_drift` could count the tokens."""
    return not report.tokens["data"].endswith(_EARLIER)


def _measure(report: Report, new: Tokenizer, documents: Sequence[Document]) -> None:
    _mark_as_earlier(report.sources, report.curve, report.exceptions)
    base = real_base(report)
    real = base and base.backend_tokenizer
    if real is None and report.tokens["encoder"] != "base":  # Nothing of the base's encoder is left to go by.
        _mark_as_earlier(report.tokens, report.cost)
        return
    counts = TokenCounts(_count(real or _without_new_tokens(new, report), documents), _count(new, documents))
    data = f"{len(documents):,} example{'s' * (len(documents) > 1)} of the new data"
    report.tokens.update({
        "basis": "measured" if real else "estimated", "data": data, "requests": len(documents), "by_own_encoder": None,
        "saving_interval": [],
        "total": counts.total(),
        "fields": counts.fields(),
    })  # fmt: skip
    report.tokens.pop("remaining", None)
    stored: dict[str, Any] = report.cost["prices"]
    before, after = counts.costs(Prices(**stored), report.cost["head_factor"])
    scale = 1000 / len(documents)
    costs = pair(before * scale, after * scale)
    report.cost.update({"data": data, "per_1000_requests": costs, "fixed_system_saving_per_1000_requests": None})


def _mark_as_earlier(*figures: sections.Figures) -> None:
    for section in figures:
        section["data"] = section["data"].removesuffix(_EARLIER) + _EARLIER


def real_base(report: Report) -> FastTokenizer | None:
    """A report names no local folder, so only a base on the Hub can be found again."""
    if not report.base["on_hub"]:
        return None
    with suppress(VocabXError):
        base = load_tokenizer(report.base["name"])
        if len(base) == report.rows["before"]:
            return base
    return None


def _without_new_tokens(new: Tokenizer, report: Report) -> Tokenizer:
    """The base as far as it was kept. It needs more tokens than the real one for words that were pruned."""
    spec = json.loads(new.to_str())
    steps = [step for step in steps_of(spec["pre_tokenizer"], "pretokenizers") if step["type"] != "Split"]
    return without_subwords(spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}, report)


def _count(tokenizer: Tokenizer, documents: Sequence[Document]) -> Counter[str]:
    """A token counts for the role in whose text it ends."""
    tokenizer = untruncated(tokenizer)
    counts: Counter[str] = Counter()
    for document in documents:
        ends = list(accumulate(len(text) for _, text in document.parts))
        offsets = tokenizer.encode(document.text, add_special_tokens=False).offsets
        counts.update(document.parts[bisect_left(ends, end)][0] for _, end in offsets)
    return counts


def _without_tokens(
    report: Report, tokenizer: FastTokenizer, documents: Sequence[Document]
) -> tuple[list[str], list[str]]:
    """The decisions' values and the frequent keys that the vocabulary's own data did not have, most used first."""
    known = {found["key"]: found for found in report.protected["keys"]}
    added = regex.compile(patterns.trie(tokenizer.get_added_vocab()))
    scanner = AnswerScanner(added, frozenset(key for key in known if "." in key))
    labels: Counter[str] = Counter()
    keys: Counter[str] = Counter()
    for document in documents:
        for key, text in sorted({(value.key, value.text) for value in scanner.values(document)}):
            if key not in known:
                keys[visible(key)] += 1
            elif known[key]["kind"] == "decision" and text not in known[key]["values"]:
                labels[f"{visible(text[:60])} of {visible(key)}"] += 1
    frequent = [key for key, n in keys.most_common() if known and n >= _MIN_KEY_SHARE * len(documents)]
    return [label for label, _ in labels.most_common()], frequent
