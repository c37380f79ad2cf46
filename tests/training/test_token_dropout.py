"""Training on other splits changes what the model reads, and never the text or what it learns to write."""

import functools
import json
import random
import re
from unittest import mock

import pytest
import torch
import toys
from hypothesis import assume, given, strategies
from trainers import config, sft
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from vocabx_hf import VocabXCallback, VocabXTokenizerTrainer
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.measure.generation import generate
from vocabx_hf.tokenizer.pieces import Pieces, without_macros
from vocabx_hf.training.labels import labelled_ids
from vocabx_hf.training.token_dropout.batches import BatchResplitter, example_spans
from vocabx_hf.training.token_dropout.loops import MAX_COPIED_TOKENS, SYNTAX, with_loop
from vocabx_hf.training.token_dropout.sequences import Resplit, Resplitter


@functools.cache
def adapted(style):
    tokenizer = VocabXTokenizerTrainer(toys.tokenizer(style)).train_from_iterator(toys.tickets())
    return tokenizer, Pieces(tokenizer)


def encoded(tokenizer, row):
    return labelled_ids(*toys.parsed([row]), tokenizer, Renderer(tokenizer))[1:]


def unchanged(ids, labels):
    return Resplit(ids, labels, list(range(len(ids))))


# The tickets' vocabulary writes this in a few tokens.
FUSED = "The customer would like us to look into the parser. "


def answer_start(labels):
    return [label >= 0 for label in labels].index(True)


@given(seed=strategies.integers(0, 10_000))
def test_a_loop_is_read_and_only_the_way_out_of_it_is_learnt(seed):
    tokenizer, pieces = adapted("qwen")
    ids, labels = encoded(tokenizer, toys.tickets(1, seed)[0])
    new = with_loop(unchanged(ids, labels), answer_start(labels), pieces, random.Random(seed))
    assert new.ids == [ids[at] for at in new.sources]
    copies = [at for at in range(len(new.ids)) if new.sources[at] in new.sources[:at]]
    assume(copies)
    assert len(copies) <= MAX_COPIED_TOKENS
    assert [label for at, label in enumerate(new.labels) if at not in copies] == labels
    assert all(labels[new.sources[at]] >= 0 and new.ids[at] != tokenizer.eos_token_id for at in copies)
    way_out = new.ids[copies[-1] + 1]
    assert new.labels[copies[0]] == way_out != new.ids[copies[0]]
    assert {new.labels[at] for at in copies} <= {
        way_out,
        ids[ids.index(tokenizer.eos_token_id, answer_start(labels)) - 1],
        -100,
    }


@pytest.mark.parametrize(
    ("answer", "loops"),
    [
        ('{"from": "the old town", "to": "the new town", "on": "2019-03-05", "seats": "2"}', False),
        ('{"why": "' + FUSED * 4 + '"}', True),
        ('{"stops": [{"town": "old"}, {"town": "new"}], "on": "2019-03-05", "seats": "2"}', True),
        (FUSED * 2, True),
        (FUSED + "The printer is on the list of all that is broken, and so it goes to them. " * 4, False),
    ],
    ids=["a flat record", "a record with fused prose", "a record with a list", "fused prose", "prose with few macros"],
)
def test_only_a_list_or_fused_prose_loops(answer, loops):
    tokenizer, pieces = adapted("qwen")
    turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": answer}]
    ids, labels = encoded(tokenizer, {"messages": turns})
    looped = [with_loop(unchanged(ids, labels), answer_start(labels), pieces, random.Random(i)) for i in range(20)]
    assert any(each.ids != ids for each in looped) == loops


def test_no_loop_of_a_record_repeats_a_part_of_a_value_or_cuts_one_short():
    tokenizer, pieces = adapted("qwen")
    towns = ["Wells", "Hull", "Ayr"]
    ids, labels = encoded(tokenizer, toys.chat("Go.", json.dumps({"on": [{"a": town} for town in towns]})))
    start = answer_start(labels)
    looped = [with_loop(unchanged(ids, labels), start, pieces, random.Random(seed)) for seed in range(30)]
    assert any(new.ids != ids for new in looped)
    for new in looped:
        assert set(re.findall(r'"a": "([^"]*)"', tokenizer.decode(new.ids))) == set(towns)
        ways_out = [at for at in range(start, len(new.ids)) if new.labels[at] not in (-100, new.ids[at])]
        assert all(SYNTAX.search(pieces.bytes_of(new.ids[at])) for at in ways_out)


def test_a_thought_and_its_reply_both_loop_and_a_text_that_was_cut_short_does_not():
    tokenizer, pieces = adapted("qwen")
    macro = max(pieces.of_macros, key=lambda i: len(pieces.of_macros[i]))
    thought, reply, special = [macro, 6, 7, 8], [macro, 10, 11, 12], [tokenizer.eos_token_id]

    def copied(ids):
        looped = [with_loop(unchanged(ids, ids), 0, pieces, random.Random(seed)).ids for seed in range(50)]
        assert max(map(len, looped)) <= len(ids) + 2 * len(thought)
        return {i for each in looped for i in each if each.count(i) > ids.count(i)}

    assert copied(special + thought + special + reply + special) == {*thought[1:], *reply[1:]}
    assert copied(special + thought + special + reply) == {*thought[1:]}


@pytest.mark.parametrize("style", toys.STYLES)
@given(seed=strategies.integers(0, 10_000), strips=strategies.booleans(), awkward=strategies.sampled_from(toys.AWKWARD))
def test_the_text_stays_and_each_label_is_how_the_text_goes_on(style, seed, strips, awkward):
    tokenizer, pieces = adapted(style)
    row = toys.tickets(1, seed)[0]
    row["messages"][1]["content"] += awkward
    ids, labels = encoded(tokenizer, row)
    new = Resplitter(pieces).resplit(unchanged(ids, labels), answer_start(labels), strips, random.Random(seed))
    assert tokenizer.decode(new.ids) == tokenizer.decode(ids)
    assert tokenizer.decode(
        [i for i, label in zip(new.ids, new.labels, strict=True) if label >= 0]
    ) == tokenizer.decode([label for label in labels if label >= 0])
    for at, label in enumerate(new.labels):
        assert label < 0 or tokenizer.decode(new.ids[at:]).startswith(tokenizer.decode([label]))
    assert set(labels) <= set(new.labels)


def test_the_first_macro_is_cut_after_each_of_its_characters():
    tokenizer, pieces = adapted("qwen")
    ids, labels = encoded(tokenizer, toys.tickets(1)[0])
    start = answer_start(labels)
    macro = tokenizer.decode(ids[start])
    read = set()
    for seed in range(2_000):
        new = Resplitter(pieces).resplit(unchanged(ids, labels), start, False, random.Random(seed))
        read |= {tokenizer.decode(new.ids[start : at + 1]) for at, source in enumerate(new.sources) if source == start}
    assert len(macro) > 5
    assert read == {macro[:n] for n in range(1, len(macro) + 1)}


@given(seed=strategies.integers(0, 10_000))
def test_no_way_out_of_a_loop_breaks_json(seed):
    rng, (tokenizer, pieces) = random.Random(seed), adapted("qwen")
    items = [{"name": name, "price": rng.randrange(60)} for name in rng.sample(["tea", "file", "list", "a b"], 3)]
    answer = json.dumps({"items": items, "note": FUSED * rng.randrange(3)})
    ids, labels = encoded(tokenizer, toys.chat("Go.", answer))
    start, end = answer_start(labels), ids.index(tokenizer.eos_token_id, answer_start(labels))
    # These keys are no macros, so few stretches are whole entries.
    tries = (with_loop(unchanged(ids, labels), start, pieces, rng) for _ in range(20))
    new = next((each for each in tries if each.ids != ids), None)
    assume(new)
    json.loads(tokenizer.decode(new.ids[start : end + len(new.ids) - len(ids)]))
    first_copy = next(at for at, source in enumerate(new.sources) if source != at)
    for at in range(first_copy, first_copy + len(new.ids) - len(ids)):
        if new.labels[at] != -100:  # It goes on with the answer, or closes it.
            goes_on = new.labels[at] == ids[first_copy] and new.sources[at] == new.sources[first_copy]
            rest = ids[first_copy:end] if goes_on else [new.labels[at]]
            json.loads(tokenizer.decode(new.ids[start:at] + rest))


def test_only_prompts_that_fit_without_their_macros_count_as_shown_so(tmp_path):
    tokenizer = VocabXTokenizerTrainer(toys.tokenizer(), learn_prompts=True).train_from_iterator(toys.tickets())
    ids, labels = encoded(tokenizer, toys.tickets(1)[0])
    batch = {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}
    for max_length, disabled, is_taught in ((len(ids), (), False), (999, (), True), (999, ["token_dropout"], False)):
        resplitter = BatchResplitter(tokenizer, config(tmp_path, max_length=max_length), None, disabled)
        assert max(resplitter(batch, step)["input_ids"].shape[1] for step in range(40)) <= max_length
        assert resplitter.has_taught_stripping == is_taught


@pytest.mark.parametrize("style", toys.STYLES)
def test_the_stripped_split_of_the_training_text_is_the_bases_own(style):
    base, rows = toys.tokenizer(style), toys.tickets()
    new = VocabXTokenizerTrainer(base, vocab_size=1024).train_from_iterator(rows, eval_data=toys.tickets(3, seed=1))
    stripped = without_macros(new, whole_words=False)
    for text in (base.apply_chat_template(row["messages"], tokenize=False) for row in rows):
        assert stripped.encode(text, add_special_tokens=False).tokens == base.tokenize(text)


def tails_of(rows, style="qwen", **options):
    trainer = VocabXTokenizerTrainer(toys.tokenizer(style), **options)
    tokenizer = trainer.train_from_iterator(rows)
    return tokenizer, trainer.report, [token for token in trainer.report.new_tokens if token.kind == "tail"]


@pytest.mark.parametrize("style", toys.STYLES)
def test_the_rest_of_a_common_opening_is_one_token_that_only_a_prefill_brings_about(style):
    rows = toys.tickets(800)
    tokenizer, _, tails = tails_of(rows, style, vocab_size=1024)
    assert len(tokenizer) == 1024
    assert {'"queue": "', 'queue": "'} <= {token.text for token in tails}
    pieces, (ids, labels) = Pieces(tokenizer), encoded(tokenizer, rows[0])
    (tail,), start = pieces.own(b'"queue": "'), answer_start(labels)
    assert tail not in tokenizer.encode('Sort by "queue": "A" first.')

    cuts = [Resplitter(pieces).resplit(unchanged(ids, labels), start, False, random.Random(i)) for i in range(300)]
    after_brace = {cut.labels[start + 1] for cut in cuts if pieces.bytes_of(cut.ids[start]) == b"{"}
    assert after_brace == {tail}


def test_there_are_no_tails_that_training_would_rarely_show_or_that_a_limit_forbids():
    assert not tails_of(toys.tickets(300))[2]
    _, report, _ = tails_of(toys.tickets(800), max_macros=12)
    assert sum(token.kind not in ("subword", "decision") for token in report.new_tokens) == 12


@pytest.mark.parametrize("padding_free", [False, True])
def test_a_batch_keeps_its_examples_and_follows_the_seed(padding_free, tmp_path):
    tokenizer, _ = adapted("qwen")
    examples = [dict(zip(("input_ids", "labels"), encoded(tokenizer, row), strict=True)) for row in toys.tickets(6)]
    batch = DataCollatorForLanguageModeling(tokenizer.pad_token_id, padding_free=padding_free)(examples)

    def resplit(seed, step):
        return BatchResplitter(tokenizer, config(tmp_path, seed=seed, pad_to_multiple_of=8), None, ["loops"])(
            batch, step
        )

    def texts(batch):
        spans = [(row, *span) for row, each in enumerate(example_spans(batch)) for span in each]
        return [text for row, a, b in spans if (text := tokenizer.decode(batch["input_ids"][row, a:b], True))]

    batches = [resplit(0, step) for step in range(20)]
    for new in batches:
        assert (new.keys(), texts(new), new["input_ids"].shape[1] % 8) == (batch.keys(), texts(batch), 0)
        if "cu_seq_lens_q" in new:
            edges = new["cu_seq_lens_q"]
            assert edges.unique()[:-1].tolist() == (new["position_ids"][0] == 0).nonzero()[:, 0].tolist()
            assert (len(edges) % 16 == 0) == (len(batch["cu_seq_lens_q"]) % 16 == 0)
    ids = [new["input_ids"].tolist() for new in batches]
    assert ids == [resplit(0, step)["input_ids"].tolist() for step in range(20)]
    assert ids != [resplit(1, step)["input_ids"].tolist() for step in range(20)]


@pytest.mark.parametrize(("padding_free", "share_of_batches"), [(False, 0.15), (True, 0.5)])
def test_a_tenth_of_the_examples_loop_and_few_padded_batches_are_widened(padding_free, share_of_batches, tmp_path):
    tokenizer, _ = adapted("qwen")
    examples = [dict(zip(("input_ids", "labels"), encoded(tokenizer, row), strict=True)) for row in toys.tickets(8)]
    batch = DataCollatorForLanguageModeling(tokenizer.pad_token_id, padding_free=padding_free)(examples)
    resplitter, n_loops = BatchResplitter(tokenizer, config(tmp_path), None), []
    for step in range(300):
        with mock.patch("vocabx_hf.training.token_dropout.batches.with_loop", wraps=with_loop) as looped:
            resplitter(batch, step)
        n_loops.append(looped.call_count)
    assert sum(n_loops) / (300 * 8) == pytest.approx(0.1, abs=0.035)
    assert sum(map(bool, n_loops)) / 300 == pytest.approx(share_of_batches, rel=0.35)


def test_a_batch_with_what_a_change_of_length_would_break_is_left_alone(tmp_path):
    tokenizer, _ = adapted("qwen")
    ids = torch.tensor([encoded(tokenizer, toys.tickets(1)[0])[0]])
    batch = {"input_ids": ids, "labels": ids, "answer_start": torch.tensor([7])}
    assert BatchResplitter(tokenizer, config(tmp_path), None)(batch, 0) is batch


def test_a_trained_model_finishes_a_prefill_and_reads_a_stripped_prompt(tmp_path):
    answers = {topic: f'{{"department_name": "{topic}", "is_urgent": false}}' for topic in ("file", "parser")}
    rows = [toys.chat(f"{i} the {topic}", answers[topic], system=None) for i in range(100) for topic in answers]
    tokenizer = toys.tokenizer()
    args = config(tmp_path, max_steps=300, per_device_train_batch_size=8, logging_steps=500)
    model = toys.model(tokenizer, initializer_range=0.1)  # From smaller weights, it never learns to read the topic.
    trainer = sft(model, tokenizer, toys.completions(rows), args, callbacks=[VocabXCallback()])
    trainer.train()

    prompt = Renderer(tokenizer).question(*toys.parsed([toys.chat("777 the parser", "?", system=None)])).prompt
    stops = [tokenizer.eos_token_id]
    (own,) = generate(trainer.model, [tokenizer.encode(prompt)], stops, 20)
    assert tokenizer.decode(own[:-1]) == answers["parser"]
    assert generate(trainer.model, [without_macros(tokenizer, False).encode(prompt).ids], stops, 20) == [own]
    for prefill in ("{", '{"', '{"department_name'):
        (ids,) = generate(trainer.model, [tokenizer.encode(prompt + prefill)], stops, 30)
        assert prefill + tokenizer.decode(ids[:-1]) == answers["parser"]
