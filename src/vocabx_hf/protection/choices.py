"""Find decisions in any format: the places where answers branch among a closed set of values.

Answers are read as units (words, numbers, marks), and places are grouped by the few units before them. A closed set
that opens or ends nearly every answer is a verdict, whatever stands beside it. Elsewhere precision comes first: a
value is no decision if its place or the words before it fix it, if it is a word of the prose, or if what follows
depends on it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

import regex

from vocabx_hf.protection.answer_formats import END_KEY, START_KEY, Choice
from vocabx_hf.tokenizer.patterns import UNSPACED

MASK = "\0"
"""Stands for text that is accounted for. No value or lead holds it."""
# Longer contexts only divide the groups that these give.
_MAX_CONTEXT = 4
# Enough for a label of several words, or a short list of them.
_MAX_VALUE_UNITS = 16
# The tokenizer looks behind for a lead at many places.
_MAX_LEAD = 32
# Fewer uses cannot show that a set of values is closed.
_MIN_USES = 16
# In a closed set, at most this share of the uses are of a value that is seen once.
_MAX_NOVELTY = 0.05
_NEARLY_ALL = 0.9
_MAX_TOP_SHARE = 0.8
# Knowing one thing says nothing of another if it helps to guess that in under this share of the uses.
_NO_GAIN = 0.05

_WORD = rf"\d+(?:[.,:]\d+)+|{UNSPACED}|(?:(?!{UNSPACED})[\w\p{{M}}])+(?:-\w+)*"
_WORDS = regex.compile(_WORD)
_UNIT = regex.compile(rf"[ \t]*(?:({_WORD})|[\s\S])")
# Up to three words, with a mark or the answer's end after them.
_PHRASE = rf"(?:{_WORD})++(?: (?:{_WORD})++){{0,2}}+(?! *\w)"
_PHRASE_OR_WORD = regex.compile(rf"{_PHRASE}|{_WORD}")
_LAST_PHRASE = regex.compile(rf"(?:[.!?]\s|[。！？\n])\W*?({_PHRASE})\W*\Z")
_SEPARATOR = regex.compile(r"(\s*[,;|+&/、，]\s*|\s+and\s+)")
_SPACES = regex.compile(r"(\s+)")
_OPENS_VALUE = regex.compile(r"(?:[:=：|(\[{<>/]\**\s*|['\"`])\Z")
# After a value, these would make it a part of a longer name, or a key.
_GOES_ON = regex.compile(r" *\w|\.\w|['\"] ?:")
_IDENTIFIER = regex.compile(r"_|\w\p{Lu}")
_OPENS_HEADING = regex.compile(r"(?:\A|\n)#+ \Z")
_ENDS_SENTENCE = regex.compile(r"[\"'*`)\]}]*(?:[.!?](?!\S)|[。！？\n]|$)")


class _Label(NamedTuple):
    answer: str
    number: int
    """The answer's."""
    start: int
    text: str = ""
    separator: str = ""
    """What parts it from the label before it, in a list."""

    @property
    def before(self) -> str:
        return self.answer[max(self.start - _MAX_LEAD, 0) : self.start]

    @property
    def after(self) -> str:
        return self.answer[self.start + len(self.text) :][:80]


def find_choices(answers: Sequence[str], min_share: float) -> list[Choice]:
    """The choices that at least `min_share` of the answers make.

    >>> [(c.key, c.leads, sorted(c.labels)) for c in find_choices(["Send it by air.", "Send it by sea."] * 9, 0.1)]
    [('it by', ('Send it by ',), ['air', 'sea'])]
    """
    claimed: set[tuple[int, int]] = set()
    choices: list[Choice] = []
    for labels in _Search(answers, min_share).label_groups():
        covered = [{(label.number, label.start + i) for i in range(len(label.text))} for label in labels]
        if sum(not claimed.isdisjoint(each) for each in covered) < len(labels) / 2:
            claimed.update(*covered)
            choices.append(_choice(labels, [choice.key for choice in choices]))
    return choices


def choice_at(place: str, answers: Sequence[str]) -> Choice | None:
    """For a place that the user names: the answer's start or end, or the text that stands before the value."""
    patterns = {START_KEY: r"\A\W*", END_KEY: rf"(?s).*(?<!\w)(?=(?:{_WORD})++\W*\Z)"}
    before = regex.compile(patterns.get(place) or regex.escape(place) + r"[ '\"]*")
    found = ((number, answer, match) for number, answer in enumerate(answers) for match in before.finditer(answer))
    labels = _phrases(_Label(answer, number, match.end()) for number, answer, match in found)
    if not _is_closed(labels):  # Other words run on from the value.
        labels = [label._replace(text=label.text.split()[0]) for label in labels]
    return _choice(labels, [], place) if labels else None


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
    """Whether the values have clearly fewer parts than there are values. Labels share words more than list items."""
    parts = {part for value in values for part in separator.split(value)[::2]}
    return len(parts) <= (0.6 if separator is _SPACES else 0.8) * len(values)


class _Search:
    def __init__(self, answers: Sequence[str], min_share: float) -> None:
        self._answers, self._least = answers, max(min_share * len(answers), _MIN_USES)
        self._units = [list(_UNIT.finditer(answer)) for answer in answers]
        self._n_uses = Counter(unit[1].casefold() for units in self._units for unit in units if unit[1])

    def label_groups(self) -> Iterator[list[_Label]]:
        """Contexts grow by one unit at a time, at the places that no shorter one has settled."""
        places = [(number, at) for number, units in enumerate(self._units) for at, unit in enumerate(units) if unit[1]]
        for n_units in range(1, _MAX_CONTEXT + 1):
            groups = defaultdict(list)
            for number, at in places:
                groups[self._context(number, at, n_units)].append((number, at))
            places = []
            for group in sorted(groups.values(), key=len, reverse=True):
                if len({number for number, _ in group}) >= self._least:
                    found = [labels for part in _parts(group) if (labels := self._labels(part))]
                    yield from found
                    places += [] if found else group

        # A verdict that ends the answer may have nothing fixed before it.
        endings = ((number, answer, _LAST_PHRASE.search(answer)) for number, answer in enumerate(self._answers))
        labels = [_Label(answer, number, match.start(1), match[1]) for number, answer, match in endings if match]
        if self._is_in_nearly_all(labels) and _is_closed(labels):
            yield labels

    def _context(self, number: int, at: int, n_units: int) -> tuple[str, ...]:
        return tuple(unit[0] for unit in self._units[number][max(at - n_units, 0) : at])

    def _ordinal(self, number: int, at: int) -> int:
        """How often the unit before a place has occurred by then, as a list's bracket has."""
        units = [unit[0] for unit in self._units[number][:at]]
        return units.count(units[-1]) if units else 0

    def _is_in_nearly_all(self, labels: Sequence[_Label]) -> bool:
        return (
            len(labels) == len({label.number for label in labels}) >= max(_NEARLY_ALL * len(self._answers), _MIN_USES)
        )

    def _labels(self, places: list[tuple[int, int]]) -> list[_Label]:
        """A value runs to a unit that closes nearly all of them, or to a mark, or is one word."""
        units = [self._units[number][at] for number, at in places]
        words = [
            _Label(unit.string, place[0], unit.start(1), unit[1]) for place, unit in zip(places, units, strict=True)
        ]
        if len(words) < self._least or not _is_closed(words):
            return []
        closed = self._up_to_closing(places, words)
        for separator in (_SEPARATOR, _SPACES) if _is_closed(closed) else (_SEPARATOR,):
            if closed and _recombine({label.text for label in closed}, separator):
                items = _split(closed, separator)
                if _is_closed(items) and self._is_decision(closed, places):
                    return items
        cuts = (closed, _phrases(words), words)
        return next((labels for labels in cuts if _is_closed(labels) and self._is_decision(labels, places)), [])

    def _up_to_closing(self, places: list[tuple[int, int]], words: list[_Label]) -> list[_Label]:
        """The closing is the earliest unit that nearly every place has later on its line. The answer's end is one."""
        ends = []
        for number, at in places:
            later = self._units[number][at + 1 : at + _MAX_VALUE_UNITS]
            on_line = later[: next((i for i, unit in enumerate(later, 1) if unit[0].endswith(("\n", MASK))), None)]
            reaches_end = at + 1 + len(on_line) == len(self._units[number])
            last = {"": len(self._answers[number])} if reaches_end else {}
            ends.append(last | {unit[0]: unit.start() for unit in reversed(on_line)})
        distances = defaultdict(list)
        for word, each in zip(words, ends, strict=True):
            for unit, end in each.items():
                distances[unit].append(end - word.start)
        shared = sorted(unit for unit in distances if len(distances[unit]) >= _NEARLY_ALL * len(places))
        closing = min(shared, key=lambda unit: sum(distances[unit]) / len(distances[unit]), default=None)
        pairs = ((word, each[closing]) for word, each in zip(words, ends, strict=True) if closing in each)
        return [word._replace(text=word.answer[word.start : end].strip().rstrip("\"'")) for word, end in pairs]

    def _is_decision(self, labels: list[_Label], places: list[tuple[int, int]]) -> bool:
        def mostly(holds: Iterable[object]) -> bool:
            return sum(map(bool, holds)) >= _NEARLY_ALL * len(labels)

        is_template = self._is_in_nearly_all(labels)
        is_opened = mostly(_OPENS_VALUE.search(label.before) for label in labels)
        is_closed_by_mark = mostly(not _GOES_ON.match(label.after) for label in labels)
        starts_answer = (
            mostly(label.start < _MAX_LEAD for label in labels) and len({each.before for each in labels}) == 1
        )
        # Where only some answers have the place, a phrase that now and then has another word in it is no decision.
        is_varied = max(Counter(label.text for label in labels).values()) <= _MAX_TOP_SHARE * len(labels)
        is_heading = mostly(_OPENS_HEADING.search(label.before) for label in labels)
        if is_heading or not (is_template or (is_opened and is_closed_by_mark and is_varied)):
            return False
        ends_answer = mostly(not _WORDS.search(label.after) for label in labels)
        is_first = mostly(not label.before.strip() for label in labels)
        is_identifier = is_first and mostly(_IDENTIFIER.search(label.text) for label in labels)
        if is_template and (starts_answer or ends_answer) and (is_opened or is_closed_by_mark or is_identifier):
            return True

        # The rest stand among other text.
        words = [self._units[number][at][1] for number, at in places]
        ordinals = [self._ordinal(number, at) for number, at in places]
        contexts = [self._context(number, at, _MAX_CONTEXT + 1) for number, at in places]
        is_prose = not is_opened and sum(self._n_uses[word] for word in set(map(str.casefold, words))) > 2 * len(words)
        if is_prose or _is_fixed_by(ordinals, words) or _is_fixed_by(contexts, words):
            return False
        shapes = Counter(
            tuple(unit[1] is None and unit[0] for unit in _UNIT.finditer(each.after))[:8] for each in labels
        )
        following = [label.after[:24] if is_closed_by_mark else " ".join(label.after.split()[:1]) for label in labels]
        if not (is_first or is_opened or is_closed_by_mark or max(Counter(following).values()) >= len(labels) / 2):
            return False  # Open text follows, as after `the` or `your`.
        return (
            mostly(_ENDS_SENTENCE.match(label.after) for label in labels)
            or (is_template and is_closed_by_mark and max(shapes.values()) >= _NEARLY_ALL * len(labels))
            or _gain([label.text for label in labels], following) < _NO_GAIN
        )


def _parts(group: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """A context may recur in an answer a fixed number of times, as in a table's row. Each time is then a part."""
    by_answer = defaultdict(list)
    for place in group:
        by_answer[place[0]].append(place)
    ((n_each, n_answers),) = Counter(map(len, by_answer.values())).most_common(1)
    if n_each == 1 or n_answers < _NEARLY_ALL * len(by_answer):
        return [group]
    return list(map(list, zip(*(places for places in by_answer.values() if len(places) == n_each), strict=True)))


def _phrases(starts: Iterable[_Label]) -> list[_Label]:
    matches = ((label, _PHRASE_OR_WORD.match(label.answer, label.start)) for label in starts)
    return [label._replace(text=match[0]) for label, match in matches if match]


def _is_closed(labels: Sequence[_Label]) -> bool:
    counts = Counter(label.text for label in labels)
    n_novel = sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= len(labels) / 4 and n_novel <= _MAX_NOVELTY * len(labels)


def _split(labels: list[_Label], separator: regex.Pattern[str]) -> list[_Label]:
    items = []
    for label in labels:
        parts = ["", *separator.split(label.text)]
        starts = list(accumulate(map(len, parts), initial=label.start))
        for i in range(1, len(parts), 2):
            items.append(label._replace(start=starts[i], text=parts[i], separator=parts[i - 1]))
    return [item for item in items if item.text]


def _by_key(keys: Sequence[Hashable], values: Sequence[str]) -> list[Counter[str]]:
    counts: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for key, value in zip(keys, values, strict=True):
        counts[key][value] += 1
    return list(counts.values())


def _is_fixed_by(keys: Sequence[Hashable], values: Sequence[str]) -> bool:
    """Whether several values each have keys that come with no other, in half of the uses."""
    pure = [seen for seen in _by_key(keys, values) if len(seen) == 1 and seen.total() >= _MIN_USES / 2]
    return len(set().union(*pure)) > 1 and sum(seen.total() for seen in pure) >= len(values) / 2


def _gain(keys: Sequence[Hashable], values: Sequence[str]) -> float:
    """How much more often a value is guessed right when its key is known. One use of each guess is left out."""
    n_right = sum(max(seen.values()) - 1 for seen in _by_key(keys, values))
    return (n_right - max(Counter(values).values())) / len(values)


def _choice(labels: list[_Label], taken: list[str], name: str = "") -> Choice:
    firsts = [label for label in labels if not label.separator]
    lead = commonprefix([label.before[::-1] for label in firsts]).partition(MASK)[0][::-1]
    starts_answer = all(label.start == len(lead) for label in firsts)
    edge = "" if lead.strip() else START_KEY if starts_answer else END_KEY
    # The last words of the lead name the choice, unless the first of them may have been cut short.
    named = regex.search(r"(?:\b\w+ (?=\w{1,2}\W*$))?\w+(?=\W*$)", lead.rpartition("\n")[2])
    is_cut = named and len(lead) == _MAX_LEAD and lead.startswith(named[0])
    name = name or edge or (named[0] if named and not is_cut else "choice")
    names = (f"{name} {number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return Choice(
        key=next(each for each in names if each not in taken),
        leads=(lead, *sorted({label.separator for label in labels} - {"", lead})),
        labels=frozenset(label.text for label in labels),
        closings=frozenset(label.after[:1] for label in labels),
        edge=edge,
    )
