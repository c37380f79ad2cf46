"""Each compiled loop against a slow, obvious version, or against `tokenizers` itself."""

import random
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import regex
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

from vocabx_hf.options import VocabXConfig
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.tokenizer import patterns
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.probes import probe_texts
from vocabx_hf.vocabulary.bpe.encode import Strings
from vocabx_hf.vocabulary.bpe.train import MergeLimits, describe_tokens, learn_merges
from vocabx_hf.vocabulary.kernels import compiled
from vocabx_hf.vocabulary.lattice.atoms import Atomiser
from vocabx_hf.vocabulary.lattice.build import LatticeBuilder, gather
from vocabx_hf.vocabulary.lattice.usage import Usage, base_path
from vocabx_hf.vocabulary.learner import BaseModel, Learner
from vocabx_hf.vocabulary.methods import MINERS
from vocabx_hf.vocabulary.methods.vocabx.candidates import mine
from vocabx_hf.vocabulary.methods.vocabx.gains import GainCounter

BOUNDARY = patterns.boundary(splits_words=False)
CHARACTERS = st.text("  \n\t's1Aa.(-_></é\u0301中のกั١\u00a0", max_size=14)


def lattice_of(texts):
    base, documents = BaseBpe(toys.tokenizer().backend_tokenizer), toys.store(texts)
    builder = LatticeBuilder(
        base, ForcedBoundaries(), toys.marker(base), VocabXConfig(), documents.n_bytes, Atomiser(base.pattern, False)
    )
    return base, builder.lattice(documents)


def random_texts(seed):
    generator = random.Random(seed)
    words = [" zig", " zag", " the", ",", ".", "(", "\n", " 12", "parser"]
    return ["".join(generator.choices(words, k=generator.randint(1, 25))) for _ in range(12)]


def texts_of(lattice, candidates):
    starts = candidates.positions[candidates.first]
    return [lattice.text(start, n_atoms) for start, n_atoms in zip(starts, candidates.n_atoms, strict=True)]


@given(st.sets(st.text("ab.|\\\n", min_size=1, max_size=4), min_size=1), st.text("ab.|\\\n", max_size=6))
def test_the_trie_matches_the_longest_string(strings, text):
    match = regex.match(patterns.trie(strings), text)
    assert (match and match[0]) == max((s for s in strings if text.startswith(s)), key=len, default=None)


def test_the_trie_narrows_a_large_alphabet_and_still_matches_the_longest_string():
    generator, alphabet = random.Random(0), "a -" + "".join(map(chr, range(0x4E00, 0x4E40)))
    strings = {"".join(generator.choices(alphabet, k=generator.randint(1, 3))) for _ in range(3000)}
    pattern = regex.compile(patterns.trie(strings))
    assert "(?=[" in pattern.pattern
    for text in ("".join(generator.choices(alphabet, k=3)) for _ in range(2000)):
        match = pattern.match(text)
        assert (match and match[0]) == next((text[:n] for n in (3, 2, 1) if text[:n] in strings), None)


@pytest.mark.parametrize("splits_words", [False, True])
@given(text=CHARACTERS)
@settings(max_examples=400)
def test_atoms_end_where_the_files_pattern_lets_a_macro_end(splits_words, text):
    atomiser = Atomiser(r"[\s\S]", splits_words)
    atoms = [atomiser.atoms[atom] for atom in atomiser.cut(text, np.array([[0, len(text)]]))[0][:-1]]
    splitter = pre_tokenizers.Split(Regex(patterns.boundary(splits_words)), "isolated")
    assert atoms == [part for part, _ in splitter.pre_tokenize_str(text)]


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize("splits_words", [False, True])
def test_steps_looked_up_by_shape_are_the_patterns_own_matches(style, splits_words):
    pattern = BaseBpe(toys.tokenizer(style).backend_tokenizer).pattern
    atomiser = Atomiser(pattern, splits_words)
    for text in toys.prose() + probe_texts(300):
        step = atomiser.cut(text, np.array([[0, len(text)]]))[1]
        steps, pretokens = atomiser.steps, atomiser.pretokens
        taken = steps.pretokens[gather(steps.starts, step[base_path(step, steps.stride)])]
        assert [pretokens[pretoken] for pretoken in taken] == regex.findall(pattern, text)


@pytest.mark.parametrize("seed", range(8))
def test_mining_finds_every_repeat_that_is_short_or_cannot_be_extended(seed):
    texts = random_texts(seed)
    documents, followers = defaultdict(set), defaultdict(list)
    for number, text in enumerate(texts):
        atoms = tuple(filter(None, regex.split(BOUNDARY, text)))
        for start in range(len(atoms)):
            for end in range(start + 1, len(atoms) + 1):
                documents[atoms[start:end]].add(number)
                followers[atoms[start:end]].append(atoms[end] if end < len(atoms) else None)
    repeats = {"".join(run): run for run in documents if len(documents[run]) >= 2}
    expected = {
        text for text, run in repeats.items() if len(run) <= 4 or len(set(followers[run])) > 1 or None in followers[run]
    }

    _, lattice = lattice_of(texts)
    candidates = mine(lattice, 2)
    found = texts_of(lattice, candidates)
    assert expected <= set(found[1:]) <= repeats.keys()
    for node, text in list(enumerate(found))[1:]:
        assert candidates.last[node] - candidates.first[node] == len(followers[repeats[text]])
        assert text in expected or MINERS[candidates.miner[node]] in ("line", "sentence")


@pytest.mark.parametrize("seed", range(8))
def test_replay_gives_the_cost_and_the_savings_of_a_string_by_string_encoder(seed):
    texts = random_texts(seed)
    base, lattice = lattice_of(texts)
    candidates = mine(lattice, 2)
    names = texts_of(lattice, candidates)
    chosen = np.random.default_rng(seed).random(len(names)) < 0.2
    chosen[0] = False
    macros = {name for name, is_chosen in zip(names, chosen, strict=True) if is_chosen}

    def n_tokens(pretoken):
        return len(base.tokenizer.model.tokenize(base.to_token_string(pretoken)))

    def matching(text, at, among):
        ends = [at + len(name) for name in among if text.startswith(name, at)]
        return sorted(end for end in ends if all(regex.match(BOUNDARY, text, pos=edge) for edge in (at, end)))

    def move(text, at, among):
        if ends := matching(text, at, among):
            return ends[-1], 1
        pretoken = regex.match(base.pattern, text, pos=at)
        return pretoken.end(), n_tokens(pretoken[0])

    def cost(text, at):
        if at == len(text):
            return 0
        end, n = move(text, at, macros)
        return n + cost(text, end)

    savings = dict.fromkeys(names, 0)
    for text in texts:
        at = 0
        while at < len(text):
            ends = matching(text, at, macros)
            for end in matching(text, at, names[1:]):
                if not ends or end > ends[-1]:
                    savings[text[at:end]] += cost(text, at) - 1 - cost(text, end)
            if ends:
                end, n = move(text, at, macros - {text[at : ends[-1]]})
                savings[text[at : ends[-1]]] += n + cost(text, end) - cost(text, at)
            at = move(text, at, macros)[0]

    live = chosen | (np.random.default_rng(seed + 1).random(len(names)) < 0.7)
    live[0] = False
    pretoken_costs = np.array([n_tokens(pretoken) for pretoken in lattice.pretokens])
    state = GainCounter(lattice, candidates).run(live, chosen, pretoken_costs, np.zeros(chosen.sum()))
    assert state.cost == sum(cost(text, 0) for text in texts)
    assert state.saving.tolist() == np.array(list(savings.values()))[live].tolist()


@pytest.mark.parametrize("style", toys.STYLES)
def test_the_compiled_bpe_equals_that_of_tokenizers(style):
    base = BaseBpe(toys.tokenizer(style).backend_tokenizer)
    words = [base.to_token_string(" " + word) for word in sorted(set(" ".join(toys.prose()).split())) if word.isascii()]
    whole = np.array([base.index.get(word, -1) for word in words]) if style == "llama" else None
    encoded, _ = Strings(base, words).encode(np.ones(len(base.tokens), bool), whole)
    for word, (start, end) in zip(words, pairwise(encoded.starts), strict=True):
        assert encoded.tokens[start:end].tolist() == [token.id for token in base.tokenizer.model.tokenize(word)]


@pytest.mark.parametrize("seed", range(8))
def test_subwords_equal_those_of_recounting_after_each_merge(seed):
    generator = random.Random(seed)
    base = BaseBpe(toys.tokenizer().backend_tokenizer)
    words = ["".join(generator.choices("zqj", k=generator.randint(2, 9))) for _ in range(30)]
    weights = [generator.uniform(1, 9) for _ in words]
    usage = Usage(np.array(weights), np.full(30, 1000), np.full(30, 2**64 - 1, np.uint64))
    encoded, _ = Strings(base, words).encode(np.ones(len(base.tokens), bool))
    token_bytes = describe_tokens(base.tokens, base.byte_level)
    learnt = learn_merges(
        encoded, usage, np.zeros(len(encoded.tokens), bool), token_bytes, token_bytes.hash, MergeLimits(12, 1, 2, 1.0)
    )

    def merged(tokens, pair):
        if len(tokens) < 2:
            return tokens
        if tuple(tokens[:2]) == pair:
            return ["".join(pair), *merged(tokens[2:], pair)]
        return [tokens[0], *merged(tokens[1:], pair)]

    def gain(pair):
        counts = [len(tokens) - len(merged(tokens, pair)) for tokens in split]
        return np.dot(counts, weights) * (1 - 1 / (1000 * sum(counts)))

    names = list(base.tokens)
    split = [[names[token] for token in encoded.tokens[a:b]] for a, b in pairwise(encoded.starts)]
    assert len(learnt.pairs) == 12
    for (left, right), learnt_gain in zip(learnt.pairs, learnt.gains, strict=True):
        pairs = {pair for tokens in split for pair in pairwise(tokens) if "".join(pair) not in names}
        assert learnt_gain == pytest.approx(max(map(gain, pairs))) == gain((names[left], names[right]))
        split = [merged(tokens, (names[left], names[right])) for tokens in split]
        names.append(names[left] + names[right])


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize("vocab_size", [512, 2048])
def test_selection_counts_the_tokens_that_the_written_tokenizer_gives(style, vocab_size):
    texts = [text for text in toys.prose() + toys.texts(toys.tickets()) if "@" not in text]  # Addresses are left out.
    base = BaseBpe(toys.tokenizer(style).backend_tokenizer)
    learnt = Learner(BaseModel.load(base.tokenizer), VocabXConfig(preset="max", vocab_size=vocab_size)).learn(
        toys.store(texts), []
    )
    n_tokens = sum(len(learnt.tokenizer.encode(text, add_special_tokens=False).ids) for text in texts)
    assert learnt.selection.cost_after == pytest.approx(n_tokens, rel=0.002)
    assert learnt.tokenizer.get_vocab_size() == vocab_size


def test_a_kernel_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError("Read-only file system")

    def double(value):
        return 2 * value

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    kernel = compiled(double)
    assert (kernel(21), kernel.stats.cache_path) == (42, None)
