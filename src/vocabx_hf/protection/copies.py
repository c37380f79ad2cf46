"""Find the words that answers copy from their prompts, in any format.

A word that is in both need not be a copy: "the" is in most prompts and most answers. So a sample shows which words
are the model's own: those that it also writes unprompted, those that every prompt has, and the JSON keys and ordinary
words that many answers have. Any other key that the prompt defines, such as a rare tool's argument, is a copy.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from vocabx_hf.corpus.documents import Document, Span
from vocabx_hf.protection.free_text import JSON_KEY, keys_of_records
from vocabx_hf.tokenizer.patterns import UNSPACED

# Scripts without spaces are read in overlapping pairs of characters, since one alone says too little.
_WORD = re.compile(rf"(\d+(?:[.,:/-]\d+)+|[^\W{UNSPACED[1:-1]}]+)|(?=({UNSPACED}{{2}})).")
# With fewer uses, a sample says nothing about a word.
_MIN_USES = 5
# A word in lower case is the model's own if this share of its uses are unprompted. A name or a number needs half.
_MIN_UNPROMPTED_SHARE = 0.05
# A fused word must be recalled, where the base would copy it. These are guesses at how many examples teach one.
_TAUGHT_EXAMPLES = 200
# A key of records that vary takes more, since the model must also learn when not to write it: with `city` fused from
# 272 calls, SmolLM2 wrote it for tools that say `location`.
_TAUGHT_EXAMPLES_OF_A_KEY = 1_000
# Copying is part of the task if there is a copied word for one example in five.
_COMMON_SHARE = 0.2


class CopyFinder:
    def __init__(
        self, sample: Sequence[Document], n_examples: int = 0, is_base_word: Callable[[str], bool] = lambda _: False
    ) -> None:
        """The sample is of `n_examples` to train on. `is_base_word` says whether the base has a token for a word."""
        in_prompt: Counter[str] = Counter()
        in_answer: Counter[str] = Counter()
        in_both: Counter[str] = Counter()
        as_key: Counter[str] = Counter()
        for document in sample:
            answer = document.text_of("assistant")
            asked = _prompt_words(document)
            answered = words_of(answer)
            in_prompt.update(asked)
            in_answer.update(answered)
            in_both.update(asked & answered)
            as_key.update(set(JSON_KEY.findall(answer)))

        sampled_share = len(sample) / max(n_examples, len(sample), 1)
        read_keys = keys_of_records(sample)
        n_taught = _TAUGHT_EXAMPLES * sampled_share

        def is_own(word: str) -> bool:
            n_uses, n_unprompted = in_answer[word], in_answer[word] - in_both[word]
            is_lower_case = word.isalpha() and word.islower()
            if word in read_keys and as_key[word] > n_uses / 2:
                return as_key[word] > min(len(sample) / 2, _TAUGHT_EXAMPLES_OF_A_KEY * sampled_share)
            if as_key[word] > min(len(sample) / 2, n_taught):
                return True
            if is_lower_case and n_unprompted >= max(_MIN_UNPROMPTED_SHARE * n_uses, 2):
                return True
            # A user's handle is in lower case too, but has no token in the base.
            if is_lower_case and n_uses > n_taught and is_base_word(word):
                return True
            # Or its being in the answer takes the odds of its being in the prompt less than halfway to certainty.
            return in_both[word] / n_uses < (1 + in_prompt[word] / len(sample)) / 2 + 0.01

        self._own = {word for word, n_uses in in_answer.items() if n_uses >= _MIN_USES and is_own(word)}
        n_copied = sum(n for word, n in in_both.items() if word not in self._own)
        self.is_common = n_copied >= _COMMON_SHARE * len(sample)
        """Whether copying is part of the task."""

    def copies(self, document: Document) -> Iterator[Span]:
        text, asked = document.text, _prompt_words(document)
        for start, end in document.answers():
            for match in _WORD.finditer(text, start, end):
                word = match[1] or match[2]
                if word in asked and word not in self._own:
                    yield match.start(), match.start() + len(word)


def words_of(text: str) -> set[str]:
    return set(words_in_order(text))


def words_in_order(text: str) -> list[str]:
    return [spaced or unspaced for spaced, unspaced in _WORD.findall(text)]


def may_be_name(text: str) -> bool:
    """Whether it starts with a capital, or with a letter of a script that has none.

    >>> [may_be_name(text) for text in ("Ana", "王小明", "table", "42")]
    [True, True, False, False]
    """
    return text[:1].isalpha() and not text[:1].islower()


def _prompt_words(document: Document) -> set[str]:
    """An answer may mend the case of a name, or take a customer's name or a schema's key from a system prompt."""
    request = words_of(document.text_of("user", "tool"))
    system = document.text_of("system")
    from_system = {*filter(may_be_name, words_of(system)), *JSON_KEY.findall(system)}
    return request | {word.title() for word in request} | from_system
