"""Choose the metrics that fit a task's answers. Each scores one answer, so that two models can be compared in pairs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from statistics import fmean
from typing import Any

import regex
from sacrebleu import CHRF

from vocabx_hf.corpus.documents import Document
from vocabx_hf.measure.scoring import Answer, final_answer, has_call_tags, is_exact, json_values, values_by_key
from vocabx_hf.measure.verdict import Scale
from vocabx_hf.measure.writing import Lexicon, count_negations, invented_values, repeats_a_phrase, variety
from vocabx_hf.protection.choices import find_choices
from vocabx_hf.protection.copies import CopyFinder, words_in_order, words_of
from vocabx_hf.tokenizer.patterns import UNSPACED

Score = Callable[[str, Answer], float | None]
"""Takes the prompt and an answer. It gives None where the reference has nothing for it to judge."""
Asked = Sequence[tuple[str, Answer]]
"""Each prompt, with the control's answer."""
ProseKeys = set[tuple[str, ...]]
Passages = Callable[[Answer], list[tuple[str, str]]]
"""Gives (the answer's text, the reference's) for each stretch of prose in an answer."""

_SENTENCE = regex.compile(
    rf"(?:\p{{L}}[\p{{L}}\p{{M}}'’,]*+ ){{2}}[^\n]{{0,200}}?\S[.!?।؟](?!\S)|{UNSPACED}{{6}}|(?: \p{{Ll}}++){{6}}"
)
_FINAL_NUMBER = regex.compile(r"(\S{2,12}+\s*+\$?)(-?\d[\d,]*+(?:\.\d+)?)\W{0,3}$")
_PROSE_CHARACTERS = 40
# Where the control gets this share of sentences word for word, they are a format, and one wrong word matters.
_MIN_EXACT_SHARE = 0.25
# Two unrelated sentences of one language score up to about this.
_CHRF_BY_CHANCE = 0.2
_N_SEARCHED = 500
_CLOSING_MARK = regex.compile(r"[.!?।؟。！？][\p{Pe}\p{Pf}\"'*`\s]*$")
_TAGGED_CALL = regex.compile(r"(?:<[|｜]?(?:tool.calls?|function|python_tag)(?![a-z])|\[TOOL_CALLS\]).*", regex.DOTALL)


@dataclass(frozen=True)
class Metric:
    name: str
    score: Score
    scale: Scale | None = (0, 1)
    """None for a user's metric that declares none."""

    def __call__(self, prompt: str, answer: Answer) -> float | None:
        """An answer that does not stop is a failure, whatever it says first."""
        score = self.score(prompt, answer)
        if score is None:
            return None
        return float(score) if answer.stopped else min(float(score), self.scale[0] if self.scale else 0)


@lru_cache(maxsize=16)  # Every metric asks about the same reference in turn.
def kind_of(reference: str) -> str:
    """
    >>> [kind_of(text) for text in ('{"a": 1}', "Let me see. <tool_call>f()", "It is on its way.", "SELECT 1")]
    ['json', 'call', 'prose', 'other']
    """
    if json_values(reference):
        return "json"
    if _TAGGED_CALL.search(final_answer(reference)):
        return "call"
    return "prose" if _SENTENCE.search(final_answer(reference)) else "other"


def fitting_metrics(prompts: Sequence[str], answers: Sequence[Answer], keys: Sequence[str]) -> list[Metric]:
    """Each kind of answer gets metrics of its own. `answers` are the control's, and `keys` hold decisions."""
    by_kind = defaultdict(list)
    for prompt, answer in zip(prompts, answers, strict=True):
        by_kind[kind_of(answer.reference)].append((prompt, answer))

    metrics = []
    for kind, asked in sorted(by_kind.items()):
        for name, score in _SCORES[kind](asked, keys).items():
            if any(score(*each) is not None for each in asked):
                shown = name if len(by_kind) == 1 else f"{name} ({kind})"
                metrics.append(Metric(shown, partial(_of_kind, kind, score)))
    return metrics + _checks(answers)


def variety_scores(control: Sequence[Answer], adapted: Sequence[Answer]) -> list[list[float | None]]:
    """For each answer, both models' variety as a share of the references'. It depends on all of a model's answers."""
    passages = partial(_passages, _prose_keys(control))
    of_references = [each for each in variety([_joined(passages(answer))[1] for answer in control]) if each]
    unit = fmean(of_references or [1])
    by_model = [variety([_joined(passages(answer))[0] for answer in answers]) for answers in (control, adapted)]
    return [[score and score / unit for score in pair] for pair in zip(*by_model, strict=True)]


def is_partly_right(answer: Answer) -> bool:
    """A model none of whose answers is scores nothing, and its saving is not worth a headline."""
    kind = kind_of(answer.reference)
    if not answer.stopped or kind in ("call", "other"):
        return answer.stopped and bool(_same_calls("", answer))
    return _right_values(set(), "", answer) > 0 if kind == "json" else _chrf("", answer) > _CHRF_BY_CHANCE


def _of_kind(kind: str, score: Score, prompt: str, answer: Answer) -> float | None:
    return score(prompt, answer) if kind_of(answer.reference) == kind else None


def _for_json(asked: Asked, _: Sequence[str]) -> dict[str, Score]:
    prose = _prose_keys([answer for _, answer in asked])
    whole: dict[str, Score] = {"fields" if prose else "exact_match": partial(_same_fields, prose)}
    in_parts: dict[str, Score] = {"values": partial(_right_values, prose)}
    in_parts["valid_json"] = lambda _, answer: json_values(answer.text) is not None
    in_parts["call_tags"] = lambda _, answer: has_call_tags(answer) if "<tool_call>" in answer.reference else None
    if prose:
        in_parts |= _for_passages(asked, partial(_passages, prose))
    # With many fields, a sound control may get no answer wholly right.
    is_ever_whole = any(_same_fields(prose, *each) for each in asked)
    return whole | in_parts if is_ever_whole or not any(is_partly_right(answer) for _, answer in asked) else in_parts


def _for_calls(*_: Any) -> dict[str, Score]:
    return {"exact_match": _same_calls, "chrf": partial(_chrf_of_passages, partial(_passages, set()))}


def _for_other(asked: Asked, _: Sequence[str]) -> dict[str, Score]:
    """Labels and code are right or wrong. Short phrases that the control seldom matches are compared as prose too."""
    return {"exact_match": _is_exact} if _is_mostly_exact(asked) else {"exact_match": _is_exact, "chrf": _chrf}


def _for_prose(asked: Asked, keys: Sequence[str]) -> dict[str, Score]:
    references = [final_answer(answer.reference) for _, answer in asked]
    ends = [reference[:400] + "\0" + reference[400:][-400:] for reference in references[:_N_SEARCHED]]
    scores: dict[str, Score] = {"exact_match": _is_exact} if _is_mostly_exact(asked) else {}
    scores |= _for_passages(asked, partial(_passages, set()))
    return scores | {"decisions": partial(_same_decisions, find_choices(ends, 0.5), keys, _end_in_numbers(references))}


def _for_passages(asked: Asked, passages: Passages) -> dict[str, Score]:
    finder = CopyFinder([_document(prompt, _joined(passages(answer))[1]) for prompt, answer in asked])
    return {
        "chrf": partial(_chrf_of_passages, passages),
        "endings": partial(_ends_as_reference, passages),
        "copied_values": lambda prompt, answer: _has_copies(finder, prompt, *_joined(passages(answer))),
        "copied_order": lambda prompt, answer: _has_copies_in_order(finder, prompt, *_joined(passages(answer))),
    }


def _checks(answers: Sequence[Answer]) -> list[Metric]:
    """The faults of writing, in prose of any kind. One that the reference has too is no fault."""
    passages = partial(_passages, _prose_keys(answers))
    references = [_joined(found)[1] for found in map(passages, answers) if found]
    if not references:
        return []
    lexicon = Lexicon(references)
    mean_length = fmean(map(len, references))

    def of_every_passage(is_sound: Callable[[str, str, str], bool], prompt: str, answer: Answer) -> float | None:
        found = passages(answer)
        known = f"{prompt}\n{answer.reference}"
        return all(is_sound(text, reference, known) for text, reference in found) if found else None

    def length(_: str, answer: Answer) -> float | None:
        text, reference = _joined(passages(answer))
        return len(text) / mean_length if reference and answer.stopped else None

    checks: dict[str, Callable[[str, str, str], bool]] = {
        "no_repeats": lambda text, reference, _: not repeats_a_phrase(text) or repeats_a_phrase(reference),
        "no_inventions": lambda text, _, known: not invented_values(text, known),
        "negations": lambda text, reference, _: count_negations(text) == count_negations(reference),
        "clean_text": lambda text, _, known: not lexicon.is_garbled(text, known),
    }
    metrics = [Metric(name, partial(of_every_passage, is_sound)) for name, is_sound in checks.items()]
    return [*metrics, Metric("length", length)]


_SCORES: dict[str, Callable[[Asked, Sequence[str]], dict[str, Score]]] = {
    "json": _for_json, "call": _for_calls, "prose": _for_prose, "other": _for_other,
}  # fmt: skip


def _is_mostly_exact(asked: Asked) -> bool:
    return fmean(is_exact(answer) for _, answer in asked) >= _MIN_EXACT_SHARE


def _is_exact(_: str, answer: Answer) -> float:
    return is_exact(answer)


def _same_calls(_: str, answer: Answer) -> float:
    """Exact match, less any words before the first call."""
    found = (_TAGGED_CALL.search(final_answer(text)) for text in (answer.reference, answer.text))
    reference, text = (match[0] if match else None for match in found)
    return is_exact(replace(answer, reference=reference, text=text or "") if reference else answer)


def _chrf(_: str, answer: Answer) -> float:
    return _chrf_of(final_answer(answer.text), final_answer(answer.reference))


def _chrf_of(text: str, reference: str) -> float:
    return CHRF().sentence_score(text, [reference]).score / 100


def _chrf_of_passages(passages: Passages, _: str, answer: Answer) -> float | None:
    scores = [_chrf_of(text, reference) for text, reference in passages(answer) if reference]
    return fmean(scores) if scores else None


def _ends_as_reference(passages: Passages, _: str, answer: Answer) -> float | None:
    """Whether each last sentence is finished, where the reference's is. chrF hardly notices a cut ending."""
    texts = [text for text, reference in passages(answer) if _CLOSING_MARK.search(reference)]
    return all(map(_CLOSING_MARK.search, texts)) if texts else None


def _document(prompt: str, reference: str) -> Document:
    return Document((("user", prompt), ("assistant", reference)))


def _copies(finder: CopyFinder, prompt: str, reference: str) -> list[str]:
    """The words that the reference copies from the prompt, in order."""
    document = _document(prompt, reference)
    return list(dict.fromkeys(document.text[start:end] for start, end in finder.copies(document)))


def _has_copies(finder: CopyFinder, prompt: str, text: str, reference: str) -> float | None:
    copied = _copies(finder, prompt, reference)
    return set(copied) <= words_of(text) if copied else None


def _has_copies_in_order(finder: CopyFinder, prompt: str, text: str, reference: str) -> float | None:
    """It tells a trip from A to B from one from B to A."""
    copied = _copies(finder, prompt, reference)
    written = dict.fromkeys(word for word in words_in_order(text) if word in copied)
    return list(written) == copied if len(copied) > 1 else None


def _end_in_numbers(references: Sequence[str]) -> bool:
    """Whether nearly every reference ends in a number after the same lead, as in `The answer is 4.`"""
    leads = Counter(match[1] for text in references if (match := _FINAL_NUMBER.search(text[-80:])))
    return max(leads.values(), default=0) >= 0.8 * len(references)


def _same_decisions(
    choices: Sequence[Any], keys: Sequence[str], has_number: bool, _: str, answer: Answer
) -> float | None:
    def decisions(text: str) -> list[Any]:
        number = _FINAL_NUMBER.search(text[-80:]) if has_number else None
        return [
            *([value.text for value in choice.find(text)] for choice in choices),
            *(values_by_key(text)[key] for key in keys),
            number and number[2].replace(",", ""),
        ]

    expected, given = (decisions(final_answer(text)) for text in (answer.reference, answer.text))
    return all(a == b for a, b in zip(expected, given, strict=True) if a) if any(expected) else None


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, (dict, list)) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _key(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(part for part in path if isinstance(part, str))


def _prose_keys(answers: Sequence[Answer]) -> ProseKeys:
    """The keys whose values are long and seldom repeat, such as a comment. No model gets those word for word."""
    by_key = defaultdict(list)
    for answer in answers:
        for path, value in _leaves(json_values(answer.reference)):
            if isinstance(value, str):
                by_key[_key(path)].append(value)
    return {
        key
        for key, texts in by_key.items()
        if len(set(texts)) > len(texts) / 2
        and fmean(len(text.encode()) >= _PROSE_CHARACTERS and bool(_SENTENCE.search(text)) for text in texts) >= 0.5
    }


def _same_fields(prose: ProseKeys, _: str, answer: Answer) -> float:
    """Exact match, but a key of prose need only be there."""

    def fields(text: str) -> dict[tuple[Any, ...], Any]:
        leaves = _leaves(json_values(text) or final_answer(text))
        return {path: ... if _key(path) in prose else value for path, value in leaves}

    return answer.stopped and fields(answer.text) == fields(answer.reference) and has_call_tags(answer)


def _right_values(prose: ProseKeys, _: str, answer: Answer) -> float:
    """The share of the values, in either, that both have. It notices damage where whole answers are seldom right."""
    given, expected = (dict(_leaves(json_values(text) or ())) for text in (answer.text, answer.reference))
    paths = [path for path in given.keys() | expected.keys() if path and _key(path) not in prose]
    if not paths:
        return bool(json_values(answer.text))
    return fmean(path in given and path in expected and given[path] == expected[path] for path in paths)


def _passages(prose: ProseKeys, answer: Answer) -> list[tuple[str, str]]:
    """All of a prose answer, the words before a call, or each key of prose."""
    kind = kind_of(answer.reference)
    if kind == "json" and prose:
        given, expected = (dict(_leaves(json_values(text) or ())) for text in (answer.text, answer.reference))
        return [(str(given.get(path, "")), str(text)) for path, text in expected.items() if _key(path) in prose]
    text, reference = final_answer(answer.text), final_answer(answer.reference)
    if kind == "call":
        return [(_TAGGED_CALL.sub("", text).strip(), _TAGGED_CALL.sub("", reference).strip())]
    return [(text, reference)] if kind == "prose" else []


def _joined(passages: Sequence[tuple[str, str]]) -> tuple[str, str]:
    return "\n".join(text for text, _ in passages), "\n".join(reference for _, reference in passages)
