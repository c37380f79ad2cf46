"""What the tokens that are left in the answers stand for, and so the one step that would save more."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
from tokenizers import Tokenizer

from vocabx_hf.corpus.documents import Document, Span
from vocabx_hf.protection.free_text import free_spans
from vocabx_hf.protection.keys import Protections
from vocabx_hf.report import Report, saving, sections
from vocabx_hf.tokenizer.checks import spans_of

PARTS = ("structure", "prose", "copied values", "labels", "empty thinking", "ends of turns")
"""Where two overlap, the later counts."""
# What the answers whose keys are in an unusual order take beyond the others.
_DISORDER = "keys out of order"
_EMPTY_THINKING = re.compile(r"\s*(?:<think>)?\s*</think>\s*")
# A longer example would take seconds.
_MAX_CHARACTERS = 50_000
# Below a tenth, a saving is about the spread between two timings of one server.
_WORTHWHILE = 0.1
# With fewer examples than this many times a token's least, many phrases fall short of it.
_ENOUGH_EXAMPLES = 10
# A model's own answers are more alike than people's, and fuse further. The most that was measured is this share of the
# tokens that people's prose leaves.
_MOST_FUSED_IN_TRAINING = 0.75
# A model that gets most answers wrong leaves few to learn from. On word problems it kept five sixths of the saving.
_LEAST_KEPT_IN_TRAINING = 0.75
# The saving is counted on few examples, and on answers that a model does not write exactly. Trained on JSON and on
# tool calls, models came within two points of it. This is twice that.
_MARGIN = 0.04
_MORE_EXAMPLES = "add examples, since a phrase becomes a token once {least} of them have it"
_STEPS = {
    "prose": _MORE_EXAMPLES,
    "copied values": "have the answers copy less, since copied text keeps the base's tokens",
    _DISORDER: "write every answer's keys in the same order, so that more of them fuse",
    "empty thinking": (
        'drop the empty thinking block: add "chat_template_kwargs": {{"enable_thinking": false}} to each example and '
        "each request, which moves it into the prompt"
    ),
}


def remaining_shares(documents: Sequence[Document], new: Tokenizer, protections: Protections) -> dict[str, float]:
    """By part, the share of the answers' tokens. A token counts for the part in which it ends."""
    documents = [each for each in documents if each.answers() and len(each.text) <= _MAX_CHARACTERS]
    counts: Counter[str] = Counter()
    structure_by_order = defaultdict(list)
    for document, prose in zip(documents, free_spans(documents, protections.kinds, protections.scanner), strict=True):
        part_at = np.full(len(document.text), -1)
        for part, (start, end) in [*(("prose", span) for span in prose), *_parts(document, protections)]:
            part_at[start:end] = np.maximum(part_at[start:end], PARTS.index(part))
        _, tokens = spans_of(new.encode(document.text, add_special_tokens=False))
        found = Counter(PARTS[part_at[end - 1]] for _, end in tokens if part_at[end - 1] >= 0)
        counts.update(found)
        order = tuple(value.key for value in protections.scanner.values(document))
        structure_by_order[order].append(found["structure"])
    counts[_DISORDER] = _n_tokens_of_disorder(structure_by_order)
    counts["structure"] -= counts[_DISORDER]
    return {part: round(n / counts.total(), 3) for part, n in counts.most_common() if n}


def _parts(document: Document, protections: Protections) -> Iterator[tuple[str, Span]]:
    for start, end in document.answers():
        yield "structure", (start, end)
        if thinking := _EMPTY_THINKING.match(document.text, start, end):
            yield "empty thinking", thinking.span()
        last_added = list(protections.scanner.added.finditer(document.text, start, end))[-1:]
        yield from (("ends of turns", match.span()) for match in last_added if match.end() == end)
    for value in protections.scanner.values(document):
        if (kind := protections.kinds.get(value.key)) in ("decision", "copy"):
            yield "labels" if kind == "decision" else "copied values", (value.start, value.end)
    if protections.copy_finder:
        yield from (("copied values", span) for span in protections.copy_finder.copies(document))


def _n_tokens_of_disorder(structure_by_order: Mapping[tuple[str, ...], Sequence[int]]) -> int:
    """The tokens of structure that answers take beyond those with the same keys in the cheapest order."""
    by_keys = defaultdict(list)
    for order, counts in structure_by_order.items():
        by_keys[tuple(sorted(order))].append(counts)
    return round(
        sum(sum(counts) - len(counts) * min(map(fmean, orders)) for orders in by_keys.values() for counts in orders)
    )


def is_all_labels(remaining: Mapping[str, float]) -> bool:
    """Whether nothing is left that any vocabulary could fuse."""
    fusable = sum(remaining.get(part, 0) for part in ("structure", "prose", "copied values"))
    return bool(remaining) and fusable < _WORTHWHILE


def advise(report: Report, min_examples: int) -> sections.Route | None:
    """Three lines: the saving, what is left, and the step for the largest part that the user can change."""
    remaining = report.tokens.get("remaining")
    if not remaining:
        return None
    answers, n_requests = report.tokens["fields"]["assistant"], report.tokens["requests"]
    saved = saving(answers)
    is_worthwhile = saved >= _WORTHWHILE
    use = "Use the callback, or `vocabx adapt`." if is_worthwhile else "That is too little to pay for a new vocabulary."
    parts = ", ".join(f"{share:.0%} {part}" for part, share in remaining.items() if share >= 0.005)
    lines = [f"The answers take {max(saved, 0):.0%} fewer tokens. {use}", f"The tokens that are left are {parts}."]
    least, most = saved - _MARGIN, min(saved + _MARGIN, 1)
    if remaining.get("prose", 0) >= _WORTHWHILE and report.options.get("own_answers") is not False:
        least = max(saved, 0) * _LEAST_KEPT_IN_TRAINING
        most = saved + (1 - saved) * remaining["prose"] * _MOST_FUSED_IN_TRAINING
        lines[0] += f" Trained on its own wording, a model would save an estimated {least:.0%} to {most:.0%}."

    steps = [step for part in remaining if (step := _STEPS.get(part)) and remaining[part] >= _WORTHWHILE]
    if report.data["learnt_from"] < _ENOUGH_EXAMPLES * min_examples and not is_all_labels(remaining):
        steps.insert(0, _MORE_EXAMPLES)
    if steps:
        lines.append(f"To save more, {steps[0].format(least=min_examples)}.")
    elif is_all_labels(remaining):
        lines.append("Nothing is left to fuse: each label is one token already.")
    else:
        lines.append("Nothing in the data stands out that would save more.")
    if thinking := remaining.get("empty thinking"):
        lines.append(f"The empty thinking block takes {thinking * answers['after'] / n_requests:.0f} tokens an answer.")
        if steps[:1] != [_STEPS["empty thinking"]]:
            lines[-1] += f" To save those, {_STEPS['empty thinking'].format()}."
    return {
        "basis": "measured",
        "data": report.tokens["data"],
        "name": "callback" if is_worthwhile else "neither",
        "advice": "\n".join(lines),
        "trained_saving": [round(least, 3), round(most, 3)],
    }
