"""Tell a record of keys and short values from an answer with prose in it."""

from __future__ import annotations

import re
from itertools import groupby

# A third or more of a call's pieces hold such a mark, and about a tenth of those of a grade with its reasoning.
_SYNTAX, _MIN_SYNTAX_SHARE = re.compile(rb'["{}\[\]<>]'), 0.2
# So many pieces with no such mark are a sentence. A date or a name takes about ten.
_SENTENCE_PIECES = 16


def is_record(texts: list[bytes]) -> bool:
    """`texts` are those of the answer's pieces."""
    is_mark = [bool(_SYNTAX.search(text)) for text in texts]
    has_sentence = any(not marks and len(list(run)) >= _SENTENCE_PIECES for marks, run in groupby(is_mark))
    return sum(is_mark) >= _MIN_SYNTAX_SHARE * len(texts) and not has_sentence
