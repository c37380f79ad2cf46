"""What switches on for a large corpus, on a small one with its thresholds lowered."""

import numpy as np
import pytest
import toys

from vocabx_hf.options import VocabXConfig
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.lattice import build as lattice
from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.methods import SearchSettings
from vocabx_hf.vocabulary.methods.vocabx.macros import CandidateIndex

TEXTS = sorted({text for text in toys.prose() + toys.texts(toys.tickets(400)) if "@" not in text})
np.random.default_rng(0).shuffle(TEXTS)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lattice, "_MIN_BLOCK_BYTES", 1)


@pytest.fixture(scope="module")
def base():
    return BaseBpe(toys.tokenizer().backend_tokenizer)


def index(base, texts, **settings):
    documents = toys.store(texts)
    builder = lattice.LatticeBuilder(
        base, ForcedBoundaries(), toys.marker(base), VocabXConfig(), documents.n_bytes, Atomiser(base.pattern, False)
    )
    return CandidateIndex(documents, builder, base, 2, SearchSettings(**settings))


def test_a_store_on_disk_gives_its_documents_back(monkeypatch):
    monkeypatch.setattr("vocabx_hf.corpus.documents._IN_MEMORY_BYTES", 100)
    documents = toys.store(TEXTS)
    assert [document.text for batch in documents.batches(999) for document in batch] == TEXTS
    head = documents.head(5000)
    assert head[:-1].n_bytes < 5000 <= head.n_bytes
    assert [document.text for part in (head, documents[len(head) :]) for document in part] == TEXTS


def test_text_beyond_the_lattice_is_replayed_exactly(base):
    once = index(base, TEXTS)
    thrice = index(base, TEXTS * 3, mined_bytes=toys.store(TEXTS).n_bytes)
    assert thrice.estimator.lattice_share == pytest.approx(1 / 3)

    def savings(index):
        candidates = index.candidates
        live, chosen = candidates.n_atoms > 0, candidates.n_atoms == 3
        state = index.counter.run(live, chosen, np.full(len(index.lattice.pretokens), 2), np.zeros(chosen.sum()))
        return state.cost, dict(zip(candidates.hash[live].tolist(), state.saving, strict=True))

    (cost, saved), (cost_thrice, saved_thrice) = savings(once), savings(thrice)
    assert cost_thrice == 3 * cost
    assert len(shared := saved.keys() & saved_thrice.keys()) > 1000
    assert all(saved_thrice[key] == 3 * saved[key] for key in shared)


def test_a_candidate_that_the_sample_lacks_is_estimated_from_its_bucket(base):
    found = index(base, TEXTS, sampled_from_bytes=0)
    live, chosen = found.candidates.n_atoms > 0, np.zeros(len(found.candidates.parent), bool)
    arguments = (live, chosen, np.ones(len(found.lattice.pretokens)), np.zeros(0))
    exact, sample = found.counter.run(*arguments), found.counter.run(*arguments, found.estimator.next_sample())
    estimate = found.estimator.extend(sample, live, chosen)
    unseen = (sample.n_documents == 0) & (exact.n_documents > 0)
    assert unseen.mean() > 0.3
    assert estimate.saving[unseen].sum() == pytest.approx(exact.saving[unseen].sum(), rel=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        SearchSettings(sampled_from_bytes=0),
        SearchSettings(sampled_from_bytes=0, min_sample_gain=0),
        SearchSettings(mined_bytes=120_000),
    ],
    ids=["sampled", "sampled to the end", "counted"],
)
def test_the_estimator_comes_close_to_exact_counting(base, settings):
    def n_tokens(settings):
        learner = Learner(BaseModel.load(base.tokenizer), VocabXConfig(preset="max", vocab_size=1024), settings)
        learnt = learner.learn(toys.store(TEXTS[100:]), [])
        return sum(map(len, learnt.tokenizer.encode_batch(TEXTS[:100])))

    assert n_tokens(settings) == pytest.approx(n_tokens(SearchSettings()), rel=0.06)
