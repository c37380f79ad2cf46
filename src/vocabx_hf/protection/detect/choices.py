"""Find decisions in any format: the places where answers branch among a closed set of values, and then go on alike.

Answers are read as units (words, numbers, marks), and places are grouped by the few units before them. A group is a
choice if a few recurring values fill it, up to a closing unit that nearly all share. Where what follows depends on the
value, as in the clauses of a query, the branch is between two structures, and no choice is reported.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

import regex

from vocabx_hf.protection.answer_formats.choice import Choice
from vocabx_hf.tokenizer.patterns import UNSPACED

MASK = "\0"
"""Stands for text that is accounted for. No value, lead or closing holds it."""
_WORD = rf"\d+(?:[.,:]\d+)+|{UNSPACED}|(?:(?!{UNSPACED})[\w\p{{M}}])+(?:-\w+)*"
_UNIT, _WORDS = regex.compile(rf"[ \t]*(?:({_WORD})|[\s\S])"), regex.compile(_WORD)
_SEPARATOR, _SPACES = regex.compile(r"(\s*[,;|+&/、，]\s*|\s+and\s+)"), regex.compile(r"(\s+)")
_STOP = regex.compile(r"[\"'*`)\]}]*(?:[.!?](?!\S)|[。！？\n]|$)")
_EDGE = ""
_MAX_CONTEXT, _MAX_VALUE_UNITS, _MAX_LEAD = 4, 16, 32
_MIN_USES, _MAX_NOVELTY, _FEW_VALUES = 16, 0.05, 12
_NEARLY_ALL, _ALWAYS = 0.9, 0.98


class _Place(NamedTuple):
    answer: int
    unit: int


class _Label(NamedTuple):
    answer: int
    start: int
    text: str
    separator: str = ""
    """What parts it from the label before it, in a list."""


def find_choices(answers: Sequence[str], min_share: float) -> list[Choice]:
    """The choices that at least `min_share` of the answers make.

    >>> [(c.key, c.leads, sorted(c.labels)) for c in find_choices(["Send it by air.", "Send it by sea."] * 9, 0.1)]
    [('it by', ('Send it by ',), ['air', 'sea'])]
    """
    matches = [list(_UNIT.finditer(answer)) for answer in answers]
    claimed: set[tuple[int, int]] = set()
    choices: list[Choice] = []
    # Read backward too, for a verdict that ends the answer and has nothing fixed before it.
    for reading in (_Reading(answers, matches, 1, min_share), _Reading(answers, matches, -1, max(min_share, 0.5))):
        for labels in reading.label_groups():
            covered = [{(label.answer, label.start + i) for i in range(len(label.text))} for label in labels]
            if sum(not claimed.isdisjoint(each) for each in covered) < 0.5 * len(labels):
                claimed.update(*covered)
                choices.append(_choice(answers, labels, [choice.key for choice in choices]))
    return choices


def is_composite(values: Collection[str]) -> bool:
    """Whether a closed set of texts is really a template around labels, or their combinations.

    >>> is_composite(["The answer is A", "The answer is B"]), is_composite(["a", "b", "a, b"])
    (True, True)
    >>> is_composite(["good", "very good", "bad", "very bad"])
    False
    """
    words = [set(_WORDS.findall(regex.sub(UNSPACED, "x", value))) for value in values]
    shared = set.intersection(*words)
    punctuated = all(regex.search(r"[^\w\s./-]", value) for value in values)
    return len(shared) >= 2 - punctuated or any(_recombine(values, each) for each in (_SEPARATOR, _SPACES))


def _recombine(values: Collection[str], separator: regex.Pattern[str]) -> bool:
    parts = {part for value in values for part in separator.split(value)[::2]}
    return len(parts) <= (0.6 if separator is _SPACES else 0.8) * len(values)


def _is_closed(values: Iterable[str], max_top_share: float = 1) -> bool:
    counts = Counter(values)
    n = counts.total()
    rare = sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= n / 4 and rare <= _MAX_NOVELTY * n and max(counts.values()) <= max_top_share * n


class _Reading:
    """The answers' units, forward or backward, between two `_EDGE`s."""

    def __init__(self, answers: Sequence[str], matches: list[list[regex.Match[str]]], step: int, share: float) -> None:
        self._answers, self._least = answers, max(share * len(answers), _MIN_USES)
        self._units = [[_EDGE, *(match[0] for match in each[::step]), _EDGE] for each in matches]
        self._spans = [[(-1, -1), *(match.span() for match in each[::step]), (-1, -1)] for each in matches]
        self._words = [
            _Place(a, u)
            for a, each in enumerate(matches)
            for u, m in enumerate(each[::step], 1)
            if m[1] and (step > 0 or u <= _MAX_CONTEXT)
        ]

    def label_groups(self) -> Iterator[list[_Label]]:
        """Contexts grow by one unit at a time, at the places that no shorter one has settled."""
        places = self._words
        for n_units in range(1, _MAX_CONTEXT + 1):
            groups = defaultdict(list)
            for place in places:
                if place.unit >= n_units:
                    groups[tuple(self._units[place.answer][place.unit - n_units : place.unit])].append(place)
            places = []
            for group in sorted(groups.values(), key=len, reverse=True):
                if self._is_frequent(group) and len(set(map(self._at, group))) > 1:
                    found = [labels for part in self._parts(group) if (labels := self._labels(part))]
                    yield from found
                    if not found:
                        places += group

    def _at(self, place: _Place, offset: int = 0) -> str:
        return self._units[place.answer][place.unit + offset]

    def _is_frequent(self, places: list[_Place]) -> bool:
        return len(places) >= self._least and len({place.answer for place in places}) >= self._least

    def _parts(self, group: list[_Place]) -> list[list[_Place]]:
        """A context may recur in an answer: a fixed number of times, as in a table's row, or freely, as in a list."""
        by_answer = defaultdict(list)
        for place in group:
            by_answer[place.answer].append(place)
        ((n_each, n_answers),) = Counter(map(len, by_answer.values())).most_common(1)
        if n_answers >= _NEARLY_ALL * len(by_answer):
            regular = [places for places in by_answer.values() if len(places) == n_each]
            return [group] if n_each == 1 else list(map(list, zip(*regular, strict=True)))
        before = [tuple(self._units[place.answer][max(place.unit - 5, 0) : place.unit]) for place in group]
        fixed = _determined(before, list(map(self._at, group)))
        return [[place for place, key in zip(group, before, strict=True) if key not in fixed]] * (
            sum(key in fixed for key in before) < 0.3 * len(group)
        )

    def _labels(self, places: list[_Place]) -> list[_Label]:
        in_most = len(places) == len({place.answer for place in places}) >= _NEARLY_ALL * len(self._answers)
        # A phrase of prose that now and then has another word in it is no decision.
        max_top_share = 1 if in_most else 0.8
        if not (self._is_frequent(places) and _is_closed(map(self._at, places), max_top_share)):
            return []
        windows = list(map(self._window, places))
        if (closing := _closing(windows)) is not None:
            pairs = zip(places, windows, strict=True)
            labels = [self._label(place, window.index(closing) + 1) for place, window in pairs if closing in window]
            texts = {label.text for label in labels}
            closed = _is_closed((label.text for label in labels), max_top_share)
            for separator in (_SEPARATOR, _SPACES) if closed else (_SEPARATOR,):
                if _recombine(texts, separator) and _is_closed(p.text for p in _split(labels, separator)):
                    return _split(labels, separator)
            if closed and self._rejoin(labels, in_most):
                return labels
        # With nothing to close it, only one of a few words counts, and only if it says nothing of the next one.
        words, following = list(map(self._at, places)), [self._at(place, 1) for place in places]
        distinct = set(words)
        is_prose = sum(word in distinct for word in following) > 0.5 * len(words)
        if in_most and len(distinct) <= _FEW_VALUES and not is_prose and _gain(words, following) < 0.05:
            return [self._label(place, 1) for place in places]
        return []

    def _rejoin(self, labels: list[_Label], in_template: bool) -> bool:
        """Whether the answers go on alike after the labels: in words, in shape, or because the sentence ends."""
        after = [self._answers[label.answer][label.start + len(label.text) :][:80] for label in labels]
        shapes = Counter(tuple(match[1] is None and match[0] for match in _UNIT.finditer(text))[:8] for text in after)
        return (
            sum(label.start < 2 or bool(_STOP.match(text)) for label, text in zip(labels, after, strict=True))
            >= _NEARLY_ALL * len(labels)
            or (in_template and max(shapes.values()) >= _NEARLY_ALL * len(labels))
            or _gain([label.text for label in labels], [text[:24] for text in after]) < 0.05
        )

    def _window(self, place: _Place) -> list[str]:
        """The units after a place, to the end of the line."""
        window = self._units[place.answer][place.unit + 1 : place.unit + _MAX_VALUE_UNITS]
        ends = (i for i, unit in enumerate(window, 1) if unit.endswith(("\n", MASK)))
        return window[: next(ends, len(window))]

    def _label(self, place: _Place, n_units: int) -> _Label:
        spans = self._spans[place.answer][place.unit : place.unit + n_units]
        text = self._answers[place.answer][min(spans)[0] : max(spans)[1]]
        return _Label(place.answer, max(spans)[1] - len(text.lstrip()), text.strip().rstrip("\"'"))


def _closing(windows: list[list[str]]) -> str | None:
    """The earliest unit that nearly every window has."""
    counts = Counter(unit for window in windows for unit in set(window))
    shared = sorted(unit for unit, n in counts.items() if n >= _NEARLY_ALL * len(windows))
    return min(shared, key=lambda unit: sum(w.index(unit) for w in windows if unit in w) / counts[unit], default=None)


def _split(labels: list[_Label], separator: regex.Pattern[str]) -> list[_Label]:
    split = []
    for label in labels:
        parts = ["", *separator.split(label.text)]
        starts = list(accumulate(map(len, parts), initial=label.start))
        split += [_Label(label.answer, starts[i], parts[i], parts[i - 1]) for i in range(1, len(parts), 2) if parts[i]]
    return split


def _by_key(keys: Sequence[Hashable], values: Sequence[str]) -> dict[Hashable, Counter[str]]:
    counts: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for key, value in zip(keys, values, strict=True):
        counts[key][value] += 1
    return counts


def _determined(keys: Sequence[Hashable], values: Sequence[str]) -> set[Hashable]:
    """The keys that always come with one value."""
    counts = _by_key(keys, values).items()
    return {key for key, seen in counts if seen.total() >= 8 and max(seen.values()) >= _ALWAYS * seen.total()}


def _gain(keys: Sequence[Hashable], values: Sequence[str]) -> float:
    """How much more often a value is guessed right when its key is known. One use of each guess is left out."""
    n_right = sum(max(seen.values()) - 1 for seen in _by_key(keys, values).values())
    return (n_right - max(Counter(values).values())) / len(values)


def _choice(answers: Sequence[str], labels: list[_Label], taken: list[str]) -> Choice:
    firsts = [label for label in labels if not label.separator]
    behind = [answers[label.answer][max(label.start - _MAX_LEAD, 0) : label.start][::-1] for label in firsts]
    ahead = [answers[label.answer][label.start + len(label.text) :][:1] for label in labels]
    lead = commonprefix(behind).partition(MASK)[0][::-1]
    # The last words of the lead name the choice, unless the first of them may have been cut short.
    named = regex.search(r"(?:\b\w+ (?=\w{1,2}\W*$))?\w+(?=\W*$)", lead.rpartition("\n")[2])
    name = named[0] if named and not (len(lead) == _MAX_LEAD and lead.startswith(named[0])) else "choice"
    names = (f"{name} {number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return Choice(
        key=next(each for each in names if each not in taken),
        leads=(lead, *sorted({label.separator for label in labels} - {"", lead})),
        labels=frozenset(label.text for label in labels),
        closings=frozenset(ahead),
    )
