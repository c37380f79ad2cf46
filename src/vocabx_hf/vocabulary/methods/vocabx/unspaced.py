"""Scripts without spaces. The base's pattern takes a whole clause at a time, so a macro would have to be one.

For a model that is to be trained, a macro may start and end wherever one of the base's tokens does, and the text
between macros keeps the base's split. Under `max` the pattern takes a character at a time, and the base's own words in
those scripts are matched as macros.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import regex

from vocabx_hf.corpus.documents import SAMPLE_BYTES, DocumentStore
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import bytes_of_token
from vocabx_hf.tokenizer.loading import untruncated
from vocabx_hf.tokenizer.patterns import BY_CHARACTER, UNSPACED
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.methods import Selection

# Less than this share of the characters is a stray quotation, and not the task's language.
_LEAST_SHARE = 0.01
_LETTER = regex.compile(UNSPACED + r"\p{M}*")
_CLAUSE = regex.compile(rf"(?:{UNSPACED}\p{{M}}*){{2,}}")
_MARK = regex.compile(r"\p{M}")


def is_unspaced(documents: DocumentStore) -> bool:
    """Whether enough of the text is in such scripts."""
    sample = "".join(document.text[:SAMPLE_BYTES] for document in documents.head())
    return not sample.isascii() and len(_LETTER.findall(sample)) > _LEAST_SHARE * len(sample)


def cuts_between_tokens(base: BaseBpe) -> Callable[[str], Array]:
    """For `Atomiser`: the places in a text, beside such a script's letters, where one of the base's tokens starts."""
    tokenizer = untruncated(base.tokenizer)

    def find_cuts(text: str) -> Array:
        cuts = np.zeros(len(text) + 1, bool)
        clauses = list(_CLAUSE.finditer(text))
        encodings = tokenizer.encode_batch([clause[0] for clause in clauses], add_special_tokens=False)
        for clause, encoding in zip(clauses, encodings, strict=True):
            # A character of several byte tokens is in the span of each, and is never cut.
            starts = [start for (_, end), (start, _) in pairwise(encoding.offsets) if start >= end]
            cuts[[clause.start() + start for start in starts if not _MARK.match(clause[0], start)]] = True
        return cuts

    return find_cuts


class Unspaced:
    def __init__(self, base: BaseBpe) -> None:
        self.pattern = f"{BY_CHARACTER}|{base.pattern}"
        self._texts = [bytes_of_token(token, base.byte_level).decode(errors="replace") for token in base.tokens]
        self.words = np.array(list(map(_is_word, self._texts)))
        """A mask of the base's tokens that the pattern now cuts up."""

    def complete(self, selection: Selection, unjudged: Array) -> Selection:
        """`unjudged` picks the kept tokens that were too rare to be candidates. Unseen text still needs them."""
        others = [self._texts[token] for token in np.flatnonzero(self.words & unjudged)]
        return replace(selection, macros=selection.macros + others, encoder="words", pattern=self.pattern)


def _is_word(text: str) -> bool:
    return "\ufffd" not in text and bool(_LETTER.search(text)) and not _LETTER.fullmatch(text)
