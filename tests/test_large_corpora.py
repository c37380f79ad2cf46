"""What switches on for a large corpus, on a small one with its thresholds lowered."""

import numpy as np
import pytest
import toys

from vocabx_hf.corpus import shelf
from vocabx_hf.options import Options
from vocabx_hf.vocabulary import lattice
from vocabx_hf.vocabulary.atoms import Atomiser
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.learning import Learner
from vocabx_hf.vocabulary.survey import Effort, Survey

TEXTS = sorted({text for text in toys.prose() + toys.texts(toys.tickets(400)) if "@" not in text})
np.random.default_rng(0).shuffle(TEXTS)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lattice, "_MIN_BLOCK_BYTES", 1)


@pytest.fixture(scope="module")
def base():
    return Base(toys.tokenizer().backend_tokenizer)


def survey(base, texts, **effort):
    documents = toys.shelf(texts)
    layout = lattice.Layout(base, Cuts(), [], Options(), documents.n_bytes, Atomiser(base.pattern, False))
    return Survey(documents, layout, base, 2, Effort(**effort))


def test_a_shelf_on_disk_gives_its_documents_back(monkeypatch):
    monkeypatch.setattr(shelf, "_IN_MEMORY_BYTES", 100)
    documents = toys.shelf(TEXTS)
    assert [document.text for batch in documents.batches(999) for document in batch] == TEXTS
    assert [document.text for part in documents.split(5000) for document in part] == TEXTS


def test_text_beyond_the_lattice_is_replayed_exactly(base):
    once = survey(base, TEXTS)
    thrice = survey(base, TEXTS * 3, mined_bytes=toys.shelf(TEXTS).n_bytes)
    assert thrice.estimator.lattice_share == pytest.approx(1 / 3)

    def savings(survey):
        candidates = survey.candidates
        live, chosen = candidates.n_atoms > 0, candidates.n_atoms == 3
        state = survey.replayer.run(live, chosen, np.full(len(survey.lattice.pieces), 2), np.zeros(chosen.sum()))
        return state.cost, dict(zip(candidates.hash[live].tolist(), state.saving, strict=True))

    (cost, saved), (cost_thrice, saved_thrice) = savings(once), savings(thrice)
    assert cost_thrice == 3 * cost
    assert len(shared := saved.keys() & saved_thrice.keys()) > 1000
    assert all(saved_thrice[key] == 3 * saved[key] for key in shared)


def test_a_candidate_that_the_sample_lacks_is_estimated_from_its_like(base):
    found = survey(base, TEXTS, sampled_from_bytes=0)
    live, chosen = found.candidates.n_atoms > 0, np.zeros(len(found.candidates.parent), bool)
    arguments = (live, chosen, np.ones(len(found.lattice.pieces)), np.zeros(0))
    exact, sample = found.replayer.run(*arguments), found.replayer.run(*arguments, found.estimator.next_sample())
    estimate = found.estimator.extend(sample, live, chosen)
    unseen = (sample.n_documents == 0) & (exact.n_documents > 0)
    assert unseen.mean() > 0.3
    assert estimate.saving[unseen].sum() == pytest.approx(exact.saving[unseen].sum(), rel=0.3)


@pytest.mark.parametrize(
    "effort",
    [Effort(sampled_from_bytes=0), Effort(sampled_from_bytes=0, min_sample_gain=0), Effort(mined_bytes=120_000)],
    ids=["sampled", "sampled to the end", "counted"],
)
def test_the_estimator_comes_close_to_exact_counting(base, effort):
    def n_tokens(effort):
        learnt = Learner(base, Options(preset="max", vocab_size=1024), None).learn(toys.shelf(TEXTS[100:]), [], effort)
        return sum(map(len, learnt.tokenizer.encode_batch(TEXTS[:100])))

    assert n_tokens(effort) == pytest.approx(n_tokens(Effort()), rel=0.06)
