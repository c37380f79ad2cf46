"""Keep people's names out of the tokens. A word that may be one is private, unless something shows it to be the task's.

A word may be a name if it has a capital, or is in a script that has none. It is the task's if answers do not take it
from their prompts, and it is common, or in nearly every prompt, or known to the base as an ordinary word. So a word
that the sample lacks, or that shows none of this, only goes without a token.

A word in lower case is private if the base has no token for it, and it is a name elsewhere or comes from the prompt.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import filterfalse, pairwise

import regex

from vocabx_hf.corpus.documents import Document, Span
from vocabx_hf.prices import GENERATED_ROLES
from vocabx_hf.protection.escapes import unescaped, unescaped_with_offsets
from vocabx_hf.protection.free_text import BOILERPLATE_SHARE
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.patterns import UNSPACED

# Twice what one frequent customer has of a task's examples. docs/privacy.md promises this figure.
COMMON_SHARE = 0.1
# Inflection leaves this many of a name's first letters alone.
_STEM_LETTERS = 4
# So few capitals are an acronym or a tag, such as ORG, and tell nobody's name.
_ACRONYM_LETTERS = 3

# Georgian's letters count as lower case, and it writes names in them.
_CASELESS = rf"(?:(?!{UNSPACED})[\p{{Lo}}\p{{Georgian}}][\p{{M}}\p{{Lm}}]*)+"
_CAPITALISED = r"(?:\p{Lu}\p{M}*){4,}|[\p{Lu}\p{Lt}]\p{M}*\p{Ll}[\p{Ll}\p{M}]*|(?:\p{Lu}\p{M}*(?!\p{Ll})){2,}"
_NAME_LIKE = regex.compile(rf"(?P<unspaced>(?:{UNSPACED}\p{{M}}*)+)|{_CASELESS}|{_CAPITALISED}")
# A JSON key is the task's, and may be copied from a schema.
_LOWER_CASE = regex.compile(r"(?<![\p{L}\p{M}])\p{Ll}[\p{Ll}\p{M}]++(?![\w-]*\\?\" ?:)")
_JOINS_PARTS = regex.compile(r"\w[._]\w")
_CHARACTER = regex.compile(r"\P{M}\p{M}*")
# Matched backward from a word: it stands inside a sentence, or after a title such as `Dr.`
_INSIDE_SENTENCE = regex.compile(r"(?r)(?:[\p{L}\p{M}\p{N},;]|\b\p{Lu}\p{Ll}{0,2}\.) ")


class NameFilter:
    def __init__(self, sample: Sequence[Document], base: BaseBpe, learns_prompts: bool = False) -> None:
        """Each count is of the examples that have a word, after unescaping and folding."""
        self._base, self._n_examples, self._learns_prompts = base, len(sample), learns_prompts
        self._written: Counter[str] = Counter()
        self._written_in_lower_case: Counter[str] = Counter()
        self._asked: Counter[str] = Counter()
        self._asked_stems: Counter[str] = Counter()
        self._prompted: Counter[str] = Counter()
        """The examples whose answer has the word, and whose prompt has its stem in a word like a name."""
        self._is_ordinary = lru_cache(1 << 16)(self._is_ordinary)  # type: ignore[method-assign]
        copied: Counter[str] = Counter()
        for document in sample:
            prompt, answer = (unescaped(_text_of(document, is_written)) for is_written in (False, True))
            asked = _name_like_words(prompt)
            written = _name_like_words(answer)
            asked_in_lower_case = _lower_case_words(prompt)
            in_lower_case = _lower_case_words(answer)
            stems = {word[:_STEM_LETTERS] for word in _name_like_words(prompt, self._only_starts_sentence)}
            self._written.update(written)
            self._written_in_lower_case.update(in_lower_case)
            self._asked.update(asked | asked_in_lower_case)
            self._asked_stems.update(stems)
            self._prompted.update(word for word in written if word[:_STEM_LETTERS] in stems)
            copied.update(in_lower_case & (asked | asked_in_lower_case))

        self._lower_case_names = {
            word
            for word, n_uses in self._written_in_lower_case.items()
            if self._follows_prompts(copied[word], n_uses, self._asked[word])
            or (self._written[word] >= n_uses and not self._admits(word.title(), is_inside_sentence=True))
        }
        self._admits = lru_cache(1 << 16)(self._admits)  # type: ignore[method-assign]

    def private_spans(self, document: Document) -> Iterator[Span]:
        """In the text that tokens may be learnt from."""
        for role, start, end in document.spans():
            if role in GENERATED_ROLES or self._learns_prompts:
                yield from ((start + left, start + right) for left, right in self._spans_in(document.text[start:end]))

    def admits(self, label: str) -> bool:
        """For a label or a key. Those are often in title case, where that says nothing."""
        return not any(self._spans_in(label, is_label=True))

    def is_base_word(self, word: str) -> bool:
        """Whether the base has a token for it in lower case."""
        return self._base.has_word(word.lower())

    def _spans_in(self, escaped: str, is_label: bool = False) -> Iterator[Span]:
        text, offsets = unescaped_with_offsets(escaped)
        for match in _NAME_LIKE.finditer(text):
            word, (start, end) = match[0], match.span()
            if match["unspaced"]:
                spans = [(start + left, start + right) for left, right in self._private_characters(word)]
            else:
                is_constant = word.isupper() and bool(_JOINS_PARTS.search(text, max(start - 2, 0), end + 2))
                is_inside = not is_label and word.istitle() and bool(_INSIDE_SENTENCE.match(text, 0, start))
                spans = [] if self._admits(word, is_inside, is_constant) else [(start, end)]
            yield from ((offsets[left], offsets[right]) for left, right in spans)

        names = self._lower_case_names
        suspects = {word for word in set(_LOWER_CASE.findall(text)) if _folded(word) in names} if names else set()
        if is_label:  # A task's own prompt may name its keys, in a data set of several tasks too.
            least = COMMON_SHARE * self._n_examples
            suspects = {word for word in suspects if self._written_in_lower_case[_folded(word)] <= least}
        if private := {word for word in suspects if not self._base.has_word(word)}:
            matches = (match for match in _LOWER_CASE.finditer(text) if match[0] in private)
            yield from ((offsets[match.start()], offsets[match.end()]) for match in matches)

    def _private_characters(self, clause: str) -> Iterator[Span]:
        """A script without spaces is judged by its pairs of characters. Each needs one pair that is admitted."""
        characters = list(_CHARACTER.finditer(clause))
        pairs = [left[0] + right[0] for left, right in pairwise(characters)]
        for at, character in enumerate(characters if pairs else ()):
            own_pairs = pairs[max(at - 1, 0) : at + 1]
            is_known = self._is_common(_folded(character[0])) or any(map(self._admits, own_pairs))
            if not is_known or any(self._is_prompted(_folded(pair)) for pair in own_pairs):
                yield character.span()

    def _admits(self, word: str, is_inside_sentence: bool = False, is_constant: bool = False) -> bool:
        """`is_constant` says that it is part of a name like `OPEN_DOOR` or `ORDERS.TOTAL`."""
        key = _folded(word)
        if self._is_prompted(key):
            return False
        if self._is_common(key) or self._asked[key] >= BOILERPLATE_SHARE * self._n_examples:
            return True
        if word.lower() == word:
            return self._base.has_word(word) or self._base.to_token_string(word) in self._base.index
        if is_constant or (word.isupper() and len(word) <= _ACRONYM_LETTERS):
            return True
        is_mostly_lower_case = self._written_in_lower_case[key] > self._written[key]
        return not is_inside_sentence and (is_mostly_lower_case or self._is_ordinary(word))

    def _is_ordinary(self, word: str) -> bool:
        """Whether the base's text had it in lower case more often than with a capital, as `please` and not `john`."""
        lower, title = (
            self._base.index.get(self._base.to_token_string(f" {each}")) for each in (word.lower(), word.title())
        )
        return lower is not None and (title is None or lower < title)

    def _only_starts_sentence(self, match: regex.Match[str]) -> bool:
        word = match[0]
        return word.istitle() and self._is_ordinary(word) and not _INSIDE_SENTENCE.match(match.string, 0, match.start())

    def _is_common(self, key: str) -> bool:
        n_examples = max(self._written[key], self._asked[key] * self._learns_prompts)
        return n_examples > max(COMMON_SHARE * self._n_examples, 1)

    def _is_prompted(self, key: str) -> bool:
        return self._follows_prompts(self._prompted[key], self._written[key], self._asked_stems[key[:_STEM_LETTERS]])

    def _follows_prompts(self, n_both: int, n_answers: int, n_prompts: int) -> bool:
        """Whether a word in the answer takes the odds of its being in the prompt over halfway to certainty."""
        share = n_prompts / self._n_examples
        return share < BOILERPLATE_SHARE and n_both > n_answers * (1 + share) / 2


def _text_of(document: Document, is_written: bool) -> str:
    return "\n".join(text for role, text in document.parts if (role in GENERATED_ROLES) == is_written)


def _name_like_words(text: str, is_exempt: Callable[[regex.Match[str]], bool] = lambda _: False) -> set[str]:
    """Of a script without spaces, each character and each pair."""
    words: set[str] = set()
    for match in filterfalse(is_exempt, _NAME_LIKE.finditer(text)):
        characters = _CHARACTER.findall(match[0]) if match["unspaced"] else [match[0]]
        words.update(characters, map("".join, pairwise(characters)))
    return set(map(_folded, words))


def _lower_case_words(text: str) -> set[str]:
    return set(map(_folded, set(_LOWER_CASE.findall(text))))


@lru_cache(1 << 16)
def _folded(word: str) -> str:
    """
    >>> _folded("JÖRMÜNDER")
    'jormunder'
    """
    letters = (each for each in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(each))
    return unicodedata.normalize("NFC", "".join(letters))
