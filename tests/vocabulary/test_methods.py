"""The reference methods: a case of each that can be worked by hand, and what binds them all."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import regex
import toys
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXError, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.registry import METHODS
from vocabx_hf.tokenizer.checks import split_text

REFERENCE = [method for method in METHODS if method != "vocabx"]
SETTINGS = [*((method, None) for method in REFERENCE), ("inplace_bpe", 200)]
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def tiny_base(*merges):
    tokens = [*BYTES, *(left + right for left, right in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer


def learn(texts, n_rows, base=None, held_out="?", **options):
    """The tokenizer, its rows beyond the bytes, and the report. An address makes each row distinct, and is left out."""
    trainer = VocabXTokenizerTrainer(base or tiny_base(), vocab_size=256 + n_rows, preset="max", **options)
    rows = (f"{text} u{i}@example.org" for i, text in enumerate(texts))
    new = trainer.train_from_iterator(rows, eval_data=[held_out])
    return new, [new.decode([i]) for i in range(256, new.get_vocab_size())], trainer.report


def test_fvt_forgets_the_bases_merges():
    # ab stands 5 times, and then abc 3 times.
    assert learn(["abc"] * 3 + ["abd"] * 2, 2, tiny_base(("b", "c")), method="fvt")[1] == ["ab", "abc"]


def test_fvt_gives_a_new_token_the_plain_mean_of_its_pieces():
    base = toys.tokenizer()
    model = toys.model(base, tie_word_embeddings=False)
    ids, tables = base.encode(toys.NEW_WORD), [model.model.embed_tokens, model.lm_head]
    means = [table.weight[ids].mean(dim=0).tolist() for table in tables]
    new = VocabXTokenizerTrainer(base, method="fvt").train_from_iterator(f"{toys.NEW_WORD}{i}" for i in range(40))
    resize_and_remap_embeddings(model, base, new)
    (row,) = new.encode(toys.NEW_WORD)
    assert len(ids) > 2
    for table, mean in zip(tables, means, strict=True):
        assert table.weight[row].tolist() == pytest.approx(mean, abs=1e-6)


def test_mwt_takes_the_commonest_n_grams_and_matches_them_left_to_right():
    new, rows, _ = learn([f"{x} a b" for x in "pqrst"] + [f"{x} b c" for x in "uvwx"] + ["y d e"] * 2, 2, method="mwt")
    assert sorted(rows) == [" a b", " b c"]
    assert new.encode(" a b c").tokens == ["ĠaĠb", "Ġ", "c"]


def test_inplace_bpe_goes_on_from_the_bases_merges_and_prunes_the_unused():
    base = tiny_base(("b", "c"), ("y", "z"))
    assert learn(["abc d"] * 3 + ["abc"] * 2, 3, base, method="inplace_bpe")[1] == ["bc", "abc", " d"]
    across = learn(["abc d"] * 3 + ["abc"] * 2, 4, base, method="inplace_bpe", max_macros=3)[1]
    assert across == ["bc", "abc", " d", "abc d"]


def test_superbpe_makes_a_set_number_of_merges_across_words_last():
    texts = ["a b"] * 5 + ["cd"] * 2
    assert learn(texts, 3, method="superbpe", max_macros=1)[1] == [" b", "cd", "a b"]
    assert learn(texts, 2, method="superbpe")[1] == [" b", "a b"]


def test_boundless_bpe_takes_a_supermerge_when_it_is_the_more_frequent():
    # After " b", the words "a" and " b" stand together 5 times.
    assert learn(["a b"] * 5 + ["cd"] * 4, 2, method="boundless_bpe")[1] == [" b", "a b"]
    assert learn(["a b"] * 5 + ["cd"] * 6, 2, method="boundless_bpe")[1] == ["cd", " b"]


def test_boundless_bpe_joins_only_whole_characters_in_scripts_without_spaces():
    new, _, _ = learn(["x中文好"] * 5 + ["文中"] * 3, 12, method="boundless_bpe")
    assert [new.decode([i]) for i in new.encode("x中文好").ids] == ["x中文好"]
    pieces = [text for text, _ in new.pre_tokenizer.pre_tokenize_str("y好好, z好")]
    assert [new.decoder.decode([piece]) for piece in pieces] == ["y", "好", "好", ",", " z", "好"]


def test_pruned_bpe_gives_the_row_of_an_internal_token_to_a_later_merge():
    # Plain BPE holds ab and abc. Only "abd" leaves ab standing, once, so its row goes to xy.
    texts = ["abc"] * 9 + ["abd"] + ["xy"] * 3
    assert learn(texts, 2, method="fvt")[1] == ["ab", "abc"]
    new, rows, report = learn(texts, 2, held_out="abd,abc,xy", method="pruned_bpe", min_exposure=2)
    assert rows == ["abc", "xy"]
    assert new.encode("abd,abc,xy").tokens == ["a", "b", "d", ",", "abc", ",", "xy"]
    assert (report.tokens["by_own_encoder"], report.tokens["encoder"]) == (7, "fewest_tokens")


def one_pass_boundless(texts, n_merges):
    """Recount everything before each merge. Ties go to an ordinary merge, and then to the earliest tokens."""
    rows = [[tuple(word.replace(" ", "Ġ")) for word in regex.findall(r" ?[a-z]+|,", text)] for text in texts]
    tokens, words, made = list(BYTES), [*dict.fromkeys("".join(word) for row in rows for word in row)], []

    def merged(items, pair, joined):
        if len(items) < 2:
            return tuple(items)
        hit = tuple(items[:2]) == pair
        return (joined if hit else items[0], *merged(items[1 + hit :], pair, joined))

    def frequency(sequences, pair):
        return sum(len(items) - len(merged(items, pair, None)) for items in sequences)

    for _ in range(n_merges):
        spelt = [word for row in rows for word in row]
        within = {pair for word in spelt for pair in pairwise(word) if "".join(pair) not in tokens}
        across = Counter(pair for row in rows for pair in set(pairwise(row)))
        options = [(-frequency(spelt, pair), 0, [*map(tokens.index, pair)], pair) for pair in within]
        options += [
            (-frequency(rows, pair), 1, [words.index(word[0]) for word in pair], pair)
            for pair, n_rows in across.items()
            if n_rows > 1 and all(len(word) == 1 and word != (",",) for word in pair)
            and pair[0][0] + pair[1][0] not in words
        ]  # fmt: skip
        *_, is_super, _, pair = min(options)
        made.append(pair[0][0] + pair[1][0] if is_super else "".join(pair))
        (words if is_super else tokens).append(made[-1])
        if is_super:
            rows = [merged(row, pair, (made[-1],)) for row in rows]
        else:
            rows = [[merged(word, pair, made[-1]) for word in row] for row in rows]
    return made, sum(len(word) for row in rows for word in row)


@pytest.mark.parametrize("seed", range(8))
def test_two_phase_boundless_bpe_equals_one_pass(seed):
    generator = random.Random(seed)
    words = [",", *(" " + "".join(generator.choices("abcd", k=generator.randint(1, 5))) for _ in range(14))]
    weights = [1 / (rank + 1) for rank in range(len(words))]
    texts = {regex.sub(",+", ",", "".join(generator.choices(words, weights, k=12))) for _ in range(40)}
    trainer = VocabXTokenizerTrainer(tiny_base(), vocab_size=256 + 30, preset="max", method="boundless_bpe")
    new = trainer.train_from_iterator(texts)

    learning = make_corpus(texts, None, Renderer(toys.tokenizer()), 0).learning
    made, n_tokens = one_pass_boundless([document.text for document in learning], 30)
    assert any("Ġ" in token[1:] for token in made)
    assert new.get_vocab().keys() - set(BYTES) == set(made)
    assert trainer.report.tokens["by_own_encoder"] == n_tokens


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize(("method", "max_macros"), SETTINGS)
def test_every_method_gives_a_folder_that_stock_loaders_read(method, max_macros, style, tmp_path):
    base = toys.tokenizer(style)
    model, rows = (
        toys.model(base),
        toys.tickets() + toys.prose() + [f"{i}{text}" for text in toys.AWKWARD for i in "ab"],
    )
    trainer = VocabXTokenizerTrainer(base, method=method, max_macros=max_macros, vocab_size=1024, preset="max")
    new = trainer.train_from_iterator(rows)
    resize_and_remap_embeddings(model, base, new).save_pretrained(tmp_path)
    new.save_pretrained(tmp_path)
    write_report(trainer.report, tmp_path)
    assert_valid(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(toys.prose()[9], return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(tmp_path)(**ids).logits.shape[-1] == len(new) <= 1024
    assert trainer.report.tokens["total"]["after"] < trainer.report.tokens["total"]["before"]


@pytest.mark.parametrize(("method", "max_macros"), SETTINGS)
def test_the_preset_protection_and_privacy_bind_every_method(method, max_macros):
    rows = toys.tickets(200) + [f"Mail zq{i % 2}@xkjv.org today, {i}" for i in range(60)]
    rows += [f"The wuzzlefump remark, {i}" for i in range(5)]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), method=method, max_macros=max_macros)
    new = trainer.train_from_iterator(rows, eval_data=toys.tickets(20, seed=1))
    assert trainer.report.new_tokens
    assert not [token for token in trainer.report.new_tokens if regex.search("zq|xk|wuzz|fump", token.text)]
    assert [count for count in trainer.report.exceptions.values() if isinstance(count, int)] == [0, 0, 0]
    assert "lost and found" in split_text(new, '{"queue": "lost and found", "priority": 40}')


@pytest.mark.parametrize(("method", "max_macros"), SETTINGS)
def test_no_method_crosses_from_a_plain_prompt_into_its_completion(method, max_macros):
    rows = [{"prompt": f"Case {i}. The answer is", "completion": f" always the same, {i}"} for i in range(40)]
    others = [f"{i}: The answer is always the same" for i in range(40)]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), method=method, max_macros=max_macros, preset="max")
    new = trainer.train_from_iterator(rows + others)
    for row in rows:
        prompt_ids = new.encode(row["prompt"])
        assert new.encode(row["prompt"] + row["completion"])[: len(prompt_ids)] == prompt_ids


@pytest.mark.parametrize("method", REFERENCE)
@pytest.mark.parametrize("text", ["jo@example.org", "x"])
def test_every_method_copes_with_nothing_to_learn(method, text):
    new = VocabXTokenizerTrainer(toys.tokenizer(), method=method).train_from_iterator([text])
    assert new.decode(new.encode("Hello")) == "Hello"


@pytest.mark.parametrize("options", [{"method": "fvt", "vocab_size": "auto"}, {"min_exposure": 3}])
def test_a_setting_of_another_method_is_refused(options):
    with pytest.raises(VocabXError, match="method="):
        VocabXTokenizerTrainer(toys.tokenizer(), **options)


def test_compare_runs_every_method_on_the_same_rows_and_ceiling(vocabx, base_folder, data_file, tmp_path):
    flags = ["--model", base_folder, "--data", data_file, "--vocab-size", 1024, "--preset", "max"]
    plot = ["--plot", tmp_path / "plot.svg"]
    methods = json.loads(vocabx("compare", *flags, *plot, "--json")[1])["methods"]
    assert {method["method"] for method in methods} == {"vocabx", *REFERENCE}
    assert all(method["base_rows_kept"] < method["rows"] <= 1024 for method in methods)
    for method in methods[:3]:
        report = json.loads(vocabx("analyze", *flags, "--method", method["method"], "--json")[1])
        assert method["fields"] == report["tokens"]["fields"]
    code, table, _ = vocabx("compare", *flags, *plot, "--method", "mwt")
    assert (code, "mwt" in table, "fvt" in table) == (0, True, False)
    assert "<svg" in plot[1].read_text()

    plot[1].write_text("A drawing of the user's.")
    assert vocabx("compare", *flags, *plot)[0] == 2
    assert plot[1].read_text() == "A drawing of the user's."
