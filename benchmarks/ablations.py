"""Take one part of the method away at a time, under `preset="max"`, and print the share of cost saved.

python benchmarks/ablations.py CORPORA TOKENIZER
"""

import functools
import sys
from contextlib import nullcontext
from unittest import mock

from common import print_table, splits, stored

from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.options import VocabXConfig
from vocabx_hf.prices import Prices, cost
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.methods.interface import MINERS, SearchSettings
from vocabx_hf.vocabulary.methods.vocabx import estimator
from vocabx_hf.vocabulary.token_counts import BaseEncoder, count_tokens

# Prices matter only where rows are scarce, so the chat corpus gets few.
CEILINGS = {"contracts": 65_536, "python_code": 65_536, "verdicts": 4_096}
SAMPLED = SearchSettings(sampled_from_bytes=0, min_sample_gain=0)
ABLATIONS = {
    "Everything, counted exactly": {},
    **{f"No {miner} miner": {"settings": SearchSettings(tuple(m for m in MINERS if m != miner))} for miner in MINERS},
    "No subwords": {"max_subwords": 0},
    "No macros": {"max_macros": 0},
    "Equal prices": {"prices": Prices(assistant=1)},
    "Estimator, then exact rounds": {"settings": SearchSettings(sampled_from_bytes=0)},
    "Estimator alone": {"settings": SAMPLED},
    "Estimator alone, zero for the unseen": {"settings": SAMPLED, "zero": True},
}


def saving(corpora, name, tokenizer, settings=None, zero=False, **options):
    model = BaseModel.load(tokenizer)
    renderer = Renderer(model.tokenizer)
    corpus = make_corpus(*(Source(str(path)) for path in splits(corpora, name)), renderer, 0)
    learner = Learner(model, VocabXConfig(preset="max", vocab_size=CEILINGS[name], **options), settings)
    with mock.patch.multiple(estimator, PRIOR_USES=0, MEMORY=0) if zero else nullcontext():
        new = learner.learn(corpus.learning, renderer.headers).tokenizer
    with BaseEncoder(corpus.held_out, model.bpe) as base_encoder:
        counts = count_tokens(base_encoder, new, {})
    before, after = cost(counts.before, Prices()), cost(counts.after, Prices())
    return round(100 * (1 - after / before), 2)


def main(corpora, tokenizer):
    def cell(ablation, name):
        measure = functools.partial(saving, corpora, name, tokenizer, **ABLATIONS[ablation])
        return f"{stored('ablations', f'{name}: {ablation}', measure):.1f}"

    rows = ((ablation, *(cell(ablation, name) for name in CEILINGS)) for ablation in ABLATIONS)
    print_table(["", *(f"`{name}`" for name in CEILINGS)], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
