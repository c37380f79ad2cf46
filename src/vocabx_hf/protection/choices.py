"""Find decisions in any format: the places where answers branch among a closed set of values.

Answers are read as units (words, numbers, marks), and places are grouped by the few units before them. A closed set
that opens or ends nearly every answer is a verdict, whatever stands beside it. Elsewhere precision comes first: a
value is no decision if its place or the words before it fix it, if it is a word of the prose, or if what follows
depends on it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from os.path import commonprefix
from statistics import fmean
from typing import NamedTuple, TypeVar

import regex

from vocabx_hf.protection.answer_formats import END_KEY, START_KEY, Choice
from vocabx_hf.protection.evidence import MAX_NOVELTY
from vocabx_hf.tokenizer.patterns import UNSPACED

T = TypeVar("T")

CHOICES_RULE = "choices"
"""The name by which `disabled_rules` switches this search off."""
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
# Data is noisy, so a tenth of the answers may depart from a pattern.
NEARLY_ALL = 0.9
# Where only some answers have the place, a phrase that now and then has another word in it is no decision.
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
    n_units_before: int = 0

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
    """A place is a `_Label` of one word. It then grows to the whole value that starts there."""

    def __init__(self, answers: Sequence[str], min_share: float) -> None:
        self._answers = answers
        self._least = max(min_share * len(answers), _MIN_USES)
        self._units = [list(_UNIT.finditer(answer)) for answer in answers]
        self._words = [
            _Label(unit.string, number, unit.start(1), unit[1], n_units_before=at)
            for number, units in enumerate(self._units)
            for at, unit in enumerate(units)
            if unit[1]
        ]
        self._n_uses = Counter(word.text.casefold() for word in self._words)

    def label_groups(self) -> Iterator[list[_Label]]:
        """Contexts grow by one unit at a time, at the places that no shorter one has settled."""
        unsettled = self._words
        for n_units in range(1, _MAX_CONTEXT + 1):
            groups = _grouped([self._context(word, n_units) for word in unsettled], unsettled)
            unsettled = []
            for group in sorted(groups, key=len, reverse=True):
                if len({word.number for word in group}) >= self._least:
                    found = [labels for part in _parts(group) if (labels := self._labels(part))]
                    yield from found
                    unsettled += [] if found else group

        # A verdict that ends the answer may have nothing fixed before it.
        endings = ((number, answer, _LAST_PHRASE.search(answer)) for number, answer in enumerate(self._answers))
        labels = [_Label(answer, number, match.start(1), match[1]) for number, answer, match in endings if match]
        if self._is_in_nearly_all(labels) and _is_closed(labels):
            yield labels

    def _context(self, word: _Label, n_units: int) -> tuple[str, ...]:
        at = word.n_units_before
        return tuple(unit[0] for unit in self._units[word.number][max(at - n_units, 0) : at])

    def _ordinal(self, word: _Label) -> int:
        """How often the unit before a place has occurred by then, as a list's bracket has."""
        units = self._context(word, word.n_units_before)
        return units.count(units[-1]) if units else 0

    def _is_in_nearly_all(self, labels: Sequence[_Label]) -> bool:
        n_answers = len({label.number for label in labels})
        return len(labels) == n_answers and n_answers >= max(NEARLY_ALL * len(self._answers), _MIN_USES)

    def _labels(self, words: list[_Label]) -> list[_Label]:
        """A value runs to a unit that closes nearly all of them, or to a mark, or is one word."""
        if len(words) < self._least or not _is_closed(words):
            return []
        closed = self._up_to_closing(words)
        for separator in (_SEPARATOR, _SPACES) if _is_closed(closed) else (_SEPARATOR,):
            if closed and _recombine({label.text for label in closed}, separator):
                items = _split(closed, separator)
                if _is_closed(items) and self._is_decision(closed, words):
                    return items
        cuts = (closed, _phrases(words), words)
        return next((labels for labels in cuts if _is_closed(labels) and self._is_decision(labels, words)), [])

    def _up_to_closing(self, words: list[_Label]) -> list[_Label]:
        """The closing is the earliest unit that nearly every place has later on its line."""
        ends = list(zip(words, map(self._possible_ends, words), strict=True))
        distances = defaultdict(list)
        for word, by_unit in ends:
            for unit, end in by_unit.items():
                distances[unit].append(end - word.start)
        shared = sorted(unit for unit in distances if len(distances[unit]) >= NEARLY_ALL * len(words))
        closing = min(shared, key=lambda unit: fmean(distances[unit]), default=None)
        closed = ((word, by_unit[closing]) for word, by_unit in ends if closing in by_unit)
        return [word._replace(text=word.answer[word.start : end].strip().rstrip("\"'")) for word, end in closed]

    def _possible_ends(self, word: _Label) -> dict[str, int]:
        """Where each unit next occurs on the word's line. The answer's end counts as the unit ""."""
        units = self._units[word.number]
        later = units[word.n_units_before + 1 : word.n_units_before + _MAX_VALUE_UNITS]
        on_line = later[: next((i for i, unit in enumerate(later, 1) if unit[0].endswith(("\n", MASK))), None)]
        ends = {unit[0]: unit.start() for unit in reversed(on_line)}
        if word.n_units_before + 1 + len(on_line) == len(units):
            ends[""] = len(word.answer)
        return ends

    def _is_decision(self, labels: list[_Label], words: list[_Label]) -> bool:
        def mostly(holds: Iterable[object]) -> bool:
            return sum(map(bool, holds)) >= NEARLY_ALL * len(labels)

        befores = [label.before for label in labels]
        afters = [label.after for label in labels]
        texts = [label.text for label in labels]
        is_template = self._is_in_nearly_all(labels)
        is_opened = mostly(map(_OPENS_VALUE.search, befores))
        is_closed_by_mark = mostly(not _GOES_ON.match(after) for after in afters)
        is_varied = _n_commonest(texts) <= _MAX_TOP_SHARE * len(labels)
        is_heading = mostly(map(_OPENS_HEADING.search, befores))
        if is_heading or not (is_template or (is_opened and is_closed_by_mark and is_varied)):
            return False

        starts_answer = mostly(label.start < _MAX_LEAD for label in labels) and len(set(befores)) == 1
        ends_answer = mostly(not _WORDS.search(after) for after in afters)
        is_first = mostly(not before.strip() for before in befores)
        is_identifier = is_first and mostly(map(_IDENTIFIER.search, texts))
        if is_template and (starts_answer or ends_answer) and (is_opened or is_closed_by_mark or is_identifier):
            return True

        # The rest stand among other text.
        if self._is_fixed(words) or (not is_opened and self._are_used_elsewhere(words)):
            return False
        following = [after[:24] if is_closed_by_mark else " ".join(after.split()[:1]) for after in afters]
        if not (is_first or is_opened or is_closed_by_mark or _n_commonest(following) >= len(labels) / 2):
            return False  # Open text follows, as after `the` or `your`.
        ends_sentence = mostly(map(_ENDS_SENTENCE.match, afters))
        has_fixed_marks = _n_commonest(map(_marks_of, afters)) >= NEARLY_ALL * len(labels)
        is_in_a_form = is_template and is_closed_by_mark and has_fixed_marks
        return ends_sentence or is_in_a_form or _gain(texts, following) < _NO_GAIN

    def _are_used_elsewhere(self, words: list[_Label]) -> bool:
        """Whether most of their uses are at other places, as those of ordinary words are."""
        return sum(self._n_uses[text] for text in {word.text.casefold() for word in words}) > 2 * len(words)

    def _is_fixed(self, words: list[_Label]) -> bool:
        texts = [word.text for word in words]
        ordinals = list(map(self._ordinal, words))
        contexts = [self._context(word, _MAX_CONTEXT + 1) for word in words]
        return _is_fixed_by(ordinals, texts) or _is_fixed_by(contexts, texts)


def _grouped(keys: Iterable[Hashable], items: Iterable[T]) -> list[list[T]]:
    groups = defaultdict(list)
    for key, item in zip(keys, items, strict=True):
        groups[key].append(item)
    return list(groups.values())


def _n_commonest(items: Iterable[Hashable]) -> int:
    return max(Counter(items).values())


def _marks_of(text: str) -> tuple[str, ...]:
    """The first few units, with every word left blank."""
    return tuple("" if unit[1] else unit[0] for unit in islice(_UNIT.finditer(text), 8))


def _parts(group: list[_Label]) -> list[list[_Label]]:
    """A context may recur in an answer a fixed number of times, as in a table's row. Each time is then a part."""
    by_answer = _grouped([word.number for word in group], group)
    ((n_each, n_answers),) = Counter(map(len, by_answer)).most_common(1)
    if n_each == 1 or n_answers < NEARLY_ALL * len(by_answer):
        return [group]
    return list(map(list, zip(*(words for words in by_answer if len(words) == n_each), strict=True)))


def _phrases(starts: Iterable[_Label]) -> list[_Label]:
    matches = ((label, _PHRASE_OR_WORD.match(label.answer, label.start)) for label in starts)
    return [label._replace(text=match[0]) for label, match in matches if match]


def _is_closed(labels: Sequence[_Label]) -> bool:
    counts = Counter(label.text for label in labels)
    n_novel = sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= len(labels) / 4 and n_novel <= MAX_NOVELTY * len(labels)


def _split(labels: list[_Label], separator: regex.Pattern[str]) -> list[_Label]:
    items = []
    for label in labels:
        parts = ["", *separator.split(label.text)]
        starts = list(accumulate(map(len, parts), initial=label.start))
        for i in range(1, len(parts), 2):
            items.append(label._replace(start=starts[i], text=parts[i], separator=parts[i - 1]))
    return [item for item in items if item.text]


def _is_fixed_by(keys: Sequence[Hashable], values: Sequence[str]) -> bool:
    """Whether several values each have keys that come with no other, in half of the uses."""
    pure = [group for group in _grouped(keys, values) if len(set(group)) == 1 and len(group) >= _MIN_USES / 2]
    return len({group[0] for group in pure}) > 1 and sum(map(len, pure)) >= len(values) / 2


def _gain(keys: Sequence[Hashable], values: Sequence[str]) -> float:
    """How much more often a value is guessed right when its key is known. One use of each guess is left out."""
    n_right = sum(_n_commonest(group) - 1 for group in _grouped(keys, values))
    return (n_right - _n_commonest(values)) / len(values)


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
