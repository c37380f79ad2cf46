"""Signs of bad writing that a score of overlap misses, or even rewards. None of them reads for meaning."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal

import regex

from vocabx_hf.tokenizer.patterns import UNSPACED

# Lengths are in twelfths of a word, so that a script without spaces can be measured by its characters.
_WORD = 12
# A Chinese word has about two characters.
_HAN_CHARACTER = 6
# A word in kana, Thai and the like has about four.
_OTHER_CHARACTER = 3
# Shorter phrases recur in sound writing.
_PHRASE = 4 * _WORD

_UNIT = regex.compile(rf"(?P<han>\p{{Han}})|(?P<unspaced>{UNSPACED}\p{{M}}*)|(?:(?!{UNSPACED})[\w'’])+")
_NUMBER = regex.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")
_CASED_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{Lu}\p{Ll}\p{M}]+")
# It is matched backward from a word. Any word may have a capital after these marks.
_SENTENCE_START = regex.compile(r"(?r)(?:\A|[.!?:\n。！？¿¡\"“«(\[{>|])[^\p{L}\p{N}]*")
_JSON_ESCAPE = regex.compile(r"\\[nrt]")


def repeats_a_phrase(text: str) -> bool:
    """Whether the text says four words in a row twice.

    >>> repeats_a_phrase("It is a pub that serves a pub that serves food."), repeats_a_phrase("It is a pub. It is.")
    (True, False)
    """
    return n_repeated_phrases(text) > 0


def n_repeated_phrases(text: str) -> int:
    phrases = list(_phrases(text, _PHRASE))
    return len(phrases) - len(set(phrases))


def _phrases(text: str, length: int) -> Iterator[tuple[str, ...]]:
    """From each word, the shortest run of words that is this long."""
    units = list(_UNIT.finditer(text.casefold()))
    words = [unit[0] for unit in units]
    lengths = [_HAN_CHARACTER if unit["han"] else _OTHER_CHARACTER if unit["unspaced"] else _WORD for unit in units]
    start = 0
    covered = 0
    for end, added in enumerate(lengths, 1):
        covered += added
        while covered >= length:
            yield tuple(words[start:end])
            covered -= lengths[start]
            start += 1


def invented_values(text: str, known: str) -> set[str]:
    """The names and numbers of `text` that `known` lacks, in whatever case or notation.

    A name is a word with a capital that does not just start a sentence. So in a script without capitals, only
    numbers are found.

    >>> sorted(invented_values("Visit the Azure Spa in Oslo for $1,200.50 or 30.", "oslo, 1200.5"))
    ['30', 'Azure', 'Spa']
    """
    text = _JSON_ESCAPE.sub("\n", text)
    known_words = set(_CASED_WORD.findall(f"{known} {_JSON_ESCAPE.sub(' ', known)}".casefold()))
    known_numbers = set(map(_value, _NUMBER.findall(known)))
    # In `1,200`, the comma may also part two numbers.
    known_numbers |= set(map(_value, _NUMBER.findall(known.replace(",", " "))))
    names = {name for name in _names(text) if name.casefold() not in known_words}
    return names | {number for number in _NUMBER.findall(text) if _value(number) not in known_numbers}


def _names(text: str) -> Iterator[str]:
    for match in _CASED_WORD.finditer(text):
        word = match[0]
        has_inner_capital = not word[1:].islower()
        if has_inner_capital or (word[0].isupper() and not _SENTENCE_START.match(text, 0, match.start())):
            yield word


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
