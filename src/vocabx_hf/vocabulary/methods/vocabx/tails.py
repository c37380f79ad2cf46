"""The tails of the macros that open answers.

The prefill `{` ends inside the macro `{"intent": "`, and leaves the model to spell out the rest in five tokens. With
that rest, its *tail*, as a token too, the prefill costs nothing.
"""

import re
from collections import Counter
from collections.abc import Sequence

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import base_ids_of
from vocabx_hf.tokenizer.patterns import trie
from vocabx_hf.tokenizer.pieces import prefill_ends

# People prefill what most answers begin with.
_MIN_SHARE_OF_EXAMPLES = 0.2
# Training cuts the first macro of about one example in seven, at one place. This shows it each tail 15 times an epoch.
_MIN_EXAMPLES_PER_CUT = 100
# A shorter tail costs one token more at most, which is not worth a new embedding.
_MIN_BASE_TOKENS = 3


def opening_tails(macros: Sequence[str], documents: DocumentStore, base: BaseBpe) -> list[str]:
    """Those that training will show often enough, the longest of the commonest opening first."""
    sample = documents.head()
    find = re.compile(trie(macros)).match
    answers = (text for document in sample for role, text in document.parts if role == "assistant")
    openings = Counter(match[0] for text in answers if (match := find(base.normalise(text))))
    tails = []
    for macro, n_uses in openings.most_common():
        share = n_uses / len(sample)
        ends = prefill_ends(macro.encode())
        if share >= _MIN_SHARE_OF_EXAMPLES and share * len(documents) >= _MIN_EXAMPLES_PER_CUT * len(ends):
            tails += [macro.encode()[end:].decode() for end in ends]
    return [tail for tail in dict.fromkeys(tails) if tail not in macros and _is_long(tail, base)]


def _is_long(text: str, base: BaseBpe) -> bool:
    token = base.to_token_string(text)
    return token not in base.index and len(base_ids_of(base.tokenizer, token, base.byte_level)) >= _MIN_BASE_TOKENS
