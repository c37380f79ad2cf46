import numpy as np
import pytest
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.bpe.prior import Copying, UnseenPrior
from vocabx_hf.vocabulary.bpe.prune import MergeTree


@pytest.mark.parametrize("style", toys.STYLES)
def test_a_word_and_its_spaced_twin_stay_or_go_together_where_answers_copy(style):
    base, space = toys.tokenizer(style), "▁" if style == "gemma" else "Ġ"
    variants = [
        (word, space + word) for word in base.get_vocab() if word.isalpha() and space + word in base.get_vocab()
    ]
    variants = [pair for pair in variants if len(pair[0]) > 1]

    def n_parted(**options):
        kept = VocabXTokenizerTrainer(base, vocab_size=960, **options).train_from_iterator(toys.tickets()).get_vocab()
        return sum((bare in kept) != (spaced in kept) for bare, spaced in variants)

    # The ceiling may fall between one pair.
    assert n_parted() <= 1 < n_parted(protect="none")


def test_unseen_tokens_are_worth_more_if_they_look_like_those_seen_once():
    base = BaseBpe(toys.tokenizer().backend_tokenizer)
    merge_tree, none = MergeTree(base), np.zeros(len(base.tokens))
    capitals, others = (
        [at for at, token in enumerate(base.tokens) if len(token) > 2 and token.isascii() and looks(token[0])]
        for looks in (str.isupper, str.islower)
    )
    seen = np.isin(np.arange(len(none)), capitals[::2]).astype(float)
    plain, copied = (
        merge_tree.values(seen, seen, none, 1, UnseenPrior(base, each, False), each)
        for each in (None, Copying(base, merge_tree.usable))
    )
    assert np.median(copied[capitals[1::2]] - plain[capitals[1::2]]) > 0 > np.median(copied[others] - plain[others])
