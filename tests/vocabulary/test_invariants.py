"""The seven invariants of docs/format.md, over generated text, for each style of base."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from vocabx_hf import VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.tokenizer.checks import token_spans

every_style = pytest.mark.parametrize("style", toys.STYLES)
every_preset = pytest.mark.parametrize("preset", ["safe", "max"])

FRAGMENTS = sorted({*" ".join(toys.prose()[:60]).split(), *toys.AWKWARD, "\n", "\n\n", "  ", "120", "7", "would like"})
familiar = st.lists(st.tuples(st.sampled_from(["", " "]), st.sampled_from(FRAGMENTS)).map("".join), max_size=5).map(
    "".join
)
any_text = st.lists(familiar | st.text(st.characters(codec="utf-8"), max_size=8), max_size=4).map("".join)


@functools.cache
def built(style, preset, vocab_size=1280):
    base = toys.tokenizer(style)
    rows = toys.tickets() + toys.prose()[:150] + [f"{i} {' '.join(toys.AWKWARD)}" for i in range(30)]
    return base, VocabXTokenizerTrainer(base, preset=preset, vocab_size=vocab_size).train_from_iterator(rows)


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@every_style
@pytest.mark.parametrize(("preset", "vocab_size"), [("safe", 1280), ("max", 1280), ("max", 384)])
@given(text=any_text)
def test_decoding_undoes_encoding(style, preset, vocab_size, text):
    base, new = built(style, preset, vocab_size)
    normaliser = base.backend_tokenizer.normalizer
    expected = normaliser.normalize_str(text) if normaliser else text
    assert new.decode(ids_of(new, text)) == (expected.replace("▁", " ") if style == "gemma" else expected)


@every_style
@every_preset
def test_text_with_nothing_new_or_pruned_gets_the_bases_tokens(style, preset):
    base, new = built(style, preset)
    old_tokens, new_tokens, compared = base.get_vocab().keys(), new.get_vocab().keys(), []

    @given(text=familiar)
    @settings(max_examples=400)
    def check(text):
        before, after = base.tokenize(text), new.tokenize(text)
        if new_tokens >= set(before) and old_tokens >= set(after):
            compared.append(text)
            assert after == before

    check()
    assert len(compared) > 20


@every_style
@every_preset
@given(question=any_text, answer=any_text)
def test_a_prompt_is_a_prefix_of_its_chat(style, preset, question, answer):
    base, new = built(style, preset)
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    prompt = base.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    prompt_ids = ids_of(new, prompt)
    assert ids_of(new, base.apply_chat_template(chat, tokenize=False))[: len(prompt_ids)] == prompt_ids


@every_style
@every_preset
def test_no_token_crosses_from_a_plain_prompt_into_its_completion(style, preset):
    rows = [{"prompt": f"Case {i}. The answer is", "completion": f" always the same, {i}"} for i in range(90)]
    new = VocabXTokenizerTrainer(toys.tokenizer(style), preset=preset, learn_prompts=True).train_from_iterator(rows)
    for row in rows:
        prompt_ids, ids = ids_of(new, row["prompt"]), ids_of(new, row["prompt"] + row["completion"])
        assert ids[: len(prompt_ids)] == prompt_ids
    assert len(new.tokenize(". The answer is")) <= 2


@every_style
@given(
    queue=st.sampled_from(["BillingDispute", "TechnicalSupport", "lost and found"]),
    priority=st.sampled_from([40, 120, 160]),
    customer=familiar.filter(lambda text: text and text.isascii()),
)
def test_protected_values_keep_their_edges_and_decisions_are_one_token(style, queue, priority, customer):
    _, new = built(style, "safe")
    text = json.dumps({"queue": queue, "priority": priority, "customer": customer, "note": "The customer"})
    spans = token_spans(new, text)
    pieces = [text[start:end].strip() for start, end in spans]
    assert queue in pieces
    assert str(priority) in pieces
    start = text.index('"customer": "') + len('"customer": "')
    assert {start, start + len(json.dumps(customer)) - 2} <= {end for _, end in spans}


@every_style
def test_auto_tokenizer_gives_the_ids_of_the_file(style, tmp_path):
    base, new = built(style, "safe")
    new.save_pretrained(tmp_path)
    toys.model(base).config.save_pretrained(tmp_path)
    loaded, from_file = AutoTokenizer.from_pretrained(tmp_path), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    @given(text=any_text)
    def check(text):
        assert loaded.encode(text) == from_file.encode(text).ids == new.encode(text)

    check()


@every_style
@given(vocab_size=st.integers(400, 2000), n_padding_rows=st.integers(0, 70))
@settings(max_examples=4)
def test_every_row_has_a_token_and_every_id_keeps_its_token(style, vocab_size, n_padding_rows):
    base = toys.tokenizer(style)
    stops = [base.eos_token_id, 1400]
    model = toys.model(base, vocab_size=len(base) + n_padding_rows, eos_token_id=stops)
    trainer = VocabXTokenizerTrainer(base, vocab_size=vocab_size, model_config=model.config)
    new = trainer.train_from_iterator(toys.tickets(40))
    resize_and_remap_embeddings(model, base, new)
    assert sorted(new.get_vocab().values()) == list(range(model.get_input_embeddings().weight.shape[0]))
    assert len(new) <= vocab_size
    for config in (model.config, model.generation_config):
        assert new.convert_ids_to_tokens(config.eos_token_id) == base.convert_ids_to_tokens(stops)
        assert new.convert_ids_to_tokens(config.pad_token_id) == "<pad>"


def test_the_same_input_gives_the_same_bytes_at_any_thread_count(base_folder, tmp_path):
    data = toys.write_examples(tmp_path / "rows.jsonl", toys.tickets() + [{"text": text} for text in toys.prose()])
    outputs = []
    for n in "14":
        threads = dict.fromkeys(("RAYON_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONHASHSEED"), n)
        command = [Path(sys.executable).with_name("vocabx"), "build", "--model", base_folder, "--data", data]
        command += ["-o", tmp_path / n, "--preset", "max", "--protect", "auto"]
        subprocess.run(command, env=os.environ | threads, check=True)
        outputs.append({path.name: path.read_bytes() for path in (tmp_path / n).iterdir()})
    assert outputs[0] == outputs[1]
