"""Signs of bad writing that a score of overlap misses, or even rewards. None of them reads for meaning."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from statistics import fmean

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
# Variety is commonly counted in trigrams.
_TRIGRAM = 3 * _WORD
# A sound sentence has a few words that no reference does. Nonsense has little else.
_MAX_UNKNOWN_SHARE = 0.5

_UNIT = regex.compile(rf"(?P<han>\p{{Han}})|(?P<unspaced>{UNSPACED}\p{{M}}*)|(?:(?!{UNSPACED})[\w'’])+")
_NUMBER = regex.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")
_CASED_WORD = regex.compile(r"[\p{Lu}\p{Ll}][\p{Lu}\p{Ll}\p{M}]+")
_ADDRESS = regex.compile(
    r"(?a)(?<![\w.+-])(?:[\w.+-]++@|https?://|www\.|[\w-]++\.[a-z]{2,6}/)[!#-&*-;=?-Z_a-z~]*[a-zA-Z0-9]"
)
# It is matched backward from a word. Any word may have a capital after these marks.
_SENTENCE_START = regex.compile(r"(?r)(?:\A|[.!?:\n。！？¿¡\"“«(\[{>|])[^\p{L}\p{N}]*")
_JSON_ESCAPE = regex.compile(r"\\[nrt]")
_NEGATION = regex.compile(
    r"\b(?:no|not|never|cannot|none|nothing|neither|nor|unable|without|nicht|kein\w*|nie|niet|geen|pas|jamais|non|não"
    r"|nunca|inte|ikke|değil|tidak|không|не|нет|ні|δεν|לא|لا|لن|ليس|नहीं|안|못)\b|n['’]t\b|[不没沒未]|ない|ません|않|없|ไม่",
    regex.IGNORECASE,
)
# A special token, a broken or control character, or two sentences with no space between them.
_STRAY_MARK = regex.compile(
    r"<[^\s<>]{1,40}>|\[/?[A-Z_]{3,}\]|[\ufffdĠ▁\x00-\x08]|(?<=\p{Ll}{2})[.,!?](?=\p{Lu}\p{Ll})"
)


def repeats_a_phrase(text: str) -> bool:
    """Whether the text says four words in a row twice.

    >>> repeats_a_phrase("It is a pub that serves a pub that serves food."), repeats_a_phrase("It is a pub. It is.")
    (True, False)
    """
    return n_repeated_phrases(text) > 0


def n_repeated_phrases(text: str) -> int:
    phrases = list(_phrases(text, _PHRASE))
    return len(phrases) - len(set(phrases))


def variety(texts: Sequence[str]) -> list[float | None]:
    """Each text's part in the share of all trigrams that are distinct; None for one that has no trigram.

    >>> variety(["It is done.", "It is done.", "We sent it.", "Yes."])
    [0.5, 0.5, 1.0, None]
    """
    trigrams = [list(_phrases(text, _TRIGRAM)) for text in texts]
    counts = Counter(trigram for each in trigrams for trigram in each)
    return [fmean(1 / counts[trigram] for trigram in each) if each else None for each in trigrams]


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
    """The names, numbers, and web or e-mail addresses of `text` that `known` lacks, in whatever case or notation.

    A name is a word with a capital that does not just start a sentence. So none is found in a script without capitals.

    >>> sorted(invented_values("Visit the Azure Spa in Oslo for $1,200.50 or 30.", "oslo, 1200.5"))
    ['30', 'Azure', 'Spa']
    """
    text = _JSON_ESCAPE.sub("\n", text)
    known_words = set(_CASED_WORD.findall(f"{known} {_JSON_ESCAPE.sub(' ', known)}".casefold()))
    known_numbers = set(map(_value, _NUMBER.findall(known)))
    # In `1,200`, the comma may also part two numbers.
    known_numbers |= set(map(_value, _NUMBER.findall(known.replace(",", " "))))
    names = {name for name in _names(text) if name.casefold() not in known_words}
    folded = known.casefold()
    addresses = {address for address in _ADDRESS.findall(text) if address.casefold() not in folded}
    return names | addresses | {number for number in _NUMBER.findall(text) if _value(number) not in known_numbers}


def _names(text: str) -> Iterator[str]:
    for match in _CASED_WORD.finditer(text):
        word = match[0]
        has_inner_capital = not word[1:].islower()
        if has_inner_capital or (word[0].isupper() and not _SENTENCE_START.match(text, 0, match.start())):
            yield word


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def count_negations(text: str) -> int:
    """In some twenty languages.

    >>> count_negations("We can't, and never will. Note that.")
    2
    """
    return len(_NEGATION.findall(text))


class Lexicon:
    """The words of some sound texts, by which to know garbled text."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._words: set[str] = set()
        self._run_together: set[str] = set()
        for words in map(_words, texts):
            self._words.update(words)
            self._run_together.update(map("".join, pairwise(words)))

    def is_garbled(self, text: str, known: str) -> bool:
        """Whether it has stray marks, a space lost or gained, or mostly unknown words. `known` may have any of those.

        >>> [Lexicon(["It is on its way."]).is_garbled(text, "") for text in ("It is on time.", "It is onits way.")]
        [False, True]
        """
        if set(_STRAY_MARK.findall(text)) - set(_STRAY_MARK.findall(known)):
            return True
        words = _words(text)
        unknown = set(words) - self._words - set(_words(known))
        is_split = any(unknown.issuperset(pair) and "".join(pair) in self._words for pair in pairwise(words))
        if is_split or unknown & self._run_together:
            return True
        return sum(len(word) for word in words if word in unknown) > _MAX_UNKNOWN_SHARE * sum(map(len, words))


def _words(text: str) -> list[str]:
    return [unit[0] for unit in _UNIT.finditer(text.casefold()) if not unit[0].isdecimal()]
