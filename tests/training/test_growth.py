"""Training an adapted model again: its vocabulary grows, and every earlier token keeps its id and its rows."""

import json
import random
import shutil

import pytest
import torch
import toys
from peft import LoraConfig
from test_stages import WORDINGS, requests, written
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.model.remap import new_ids
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.tokenizer.manifest import manifest_of

OLD_QUEUES = ["card_arrival", "exchange_rate"]


def tickets(queues, n_rows=120, first=1000, **more):
    rng = random.Random(0)
    answers = [{"queue": rng.choice(queues), "number": first + i, **more} for i in range(n_rows)]
    return [toys.chat(f"Ticket {answer['number']}", json.dumps(answer)) for answer in answers]


NEXT_MONTH = tickets([*OLD_QUEUES, "frozen_wallet"], first=2000, policy="standard_terms_2")


def first_version(folder, style="qwen", rows=None, **settings):
    tokenizer = toys.tokenizer(style)
    model = toys.model(tokenizer, initializer_range=0.1)
    sft(model, tokenizer, rows or tickets(OLD_QUEUES), config(folder, **settings), callbacks=[VocabXCallback()]).train()
    return folder


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    return first_version(tmp_path_factory.mktemp("growth") / "v1")


def retrainer(model, folder, rows=NEXT_MONTH, options=None, settings=None, **keywords):
    args = config(folder, **settings or {})
    return sft(str(model), None, rows, args, callbacks=[VocabXCallback(**options or {})], **keywords)


def texts_of_tokens(tokenizer, row):
    return [tokenizer.decode([i]) for i in tokenizer.encode(row["messages"][-1]["content"], add_special_tokens=False)]


@pytest.mark.parametrize("style", toys.STYLES)
def test_new_labels_and_keys_get_tokens_and_the_old_ids_and_rows_stay(style, tmp_path):
    v1 = first_version(tmp_path / "v1", style)
    trainer = retrainer(v1, tmp_path / "v2")
    old, old_model = AutoTokenizer.from_pretrained(v1), AutoModelForCausalLM.from_pretrained(v1)
    for name in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(trainer.model, name)().weight[: len(old)], getattr(old_model, name)().weight)
    assert new_ids(trainer.model) == list(range(len(old), len(trainer.processing_class)))

    trainer.train()
    assert_valid(tmp_path / "v2")
    new = AutoTokenizer.from_pretrained(tmp_path / "v2")
    assert old.get_vocab().items() < new.get_vocab().items()
    tokens = texts_of_tokens(new, tickets(["frozen_wallet"], policy="standard_terms_2")[0])
    assert any("frozen_wallet" in token for token in tokens)
    assert any("policy" in token and "standard_terms" in token for token in tokens)
    chats = [old.apply_chat_template(row["messages"], tokenize=False) for row in tickets(OLD_QUEUES, 10)]
    assert new(chats).input_ids == old(chats).input_ids


def test_the_report_of_a_twice_grown_vocabulary_is_against_the_original_base(v1, tmp_path):
    retrainer(v1, tmp_path / "v2").train()
    rows = tickets([*OLD_QUEUES, "lost_parcel"], policy="standard_terms_2")
    retrainer(tmp_path / "v2", tmp_path / "v3", rows).train()
    assert_valid(tmp_path / "v3")
    first, last = stored_report(str(v1)), stored_report(str(tmp_path / "v3"))
    assert (last.base, last.rows["before"]) == (first.base, first.rows["before"])
    assert last.rows["kept"] + len(last.new_tokens) == last.rows["after"]
    assert {token.text for token in first.new_tokens} < {token.text for token in last.new_tokens}
    answers = [row["messages"][-1]["content"] for row in rows]
    tokenizers = toys.tokenizer(), AutoTokenizer.from_pretrained(tmp_path / "v3")
    before, after = (sum(len(each.tokenize(answer)) + 1 for answer in answers) for each in tokenizers)
    assert saving(last.written_tokens) == pytest.approx(1 - after / before, abs=0.03)
    assert len(texts_of_tokens(tokenizers[1], NEXT_MONTH[0])) <= len(texts_of_tokens(tokenizers[1], rows[0]))


def test_data_with_only_the_new_label_gives_it_a_token_of_its_own(v1, tmp_path):
    tokenizer = retrainer(v1, tmp_path, tickets(["frozen_wallet"], 30)).processing_class
    (label,) = [token for token in texts_of_tokens(tokenizer, tickets(["frozen_wallet"])[0]) if "frozen" in token]
    assert label.strip(' "') == "frozen_wallet"


@pytest.mark.parametrize(
    ("rows", "options"), [(tickets(OLD_QUEUES, 200), {}), (NEXT_MONTH, {"disabled_steps": ["growth"]})]
)
def test_the_tokenizer_stays_as_it_is_with_nothing_to_add_or_with_growth_off(rows, options, v1, tmp_path):
    retrainer(v1, tmp_path, rows, options).train()
    assert_valid(tmp_path)
    old, new = (manifest_of(AutoTokenizer.from_pretrained(folder)) for folder in (v1, tmp_path))
    assert new == old


def test_an_excluded_string_that_an_old_token_holds_stops_the_run(v1, tmp_path):
    with pytest.raises(VocabXError, match="holds an excluded string"):
        retrainer(v1, tmp_path, options={"exclude": ["card_arrival"]})


def test_without_its_report_a_model_trains_on_with_the_tokens_that_it_has(v1, tmp_path, caplog, vocabx):
    (shutil.copytree(v1, tmp_path / "v1") / "vocabx_report.json").unlink()
    assert len(retrainer(tmp_path / "v1", tmp_path / "v2").processing_class) == len(AutoTokenizer.from_pretrained(v1))
    assert "cannot grow, since its report is missing" in caplog.text
    data = toys.write_examples(tmp_path / "next.jsonl", NEXT_MONTH)
    assert "cannot grow" in vocabx("adapt", "--model", tmp_path / "v1", "--data", data, "-o", tmp_path / "v3")[2]


def test_starting_again_is_advised_where_the_old_boundaries_stand_in_the_way(v1, tmp_path):
    def warnings(rows):
        return " ".join(retrainer(v1, tmp_path, rows).processing_class.vocabx_report.warnings)

    one_answer = json.dumps({"queue": "card_arrival", "number": 1000})
    assert "Starting again from" in warnings([toys.chat(f"Ticket {i}", one_answer) for i in range(120)])
    assert "Starting again from" not in warnings(NEXT_MONTH)


def test_an_adapter_merges_into_the_earlier_model_with_the_grown_vocabulary(v1, tmp_path, vocabx):
    trainer = retrainer(v1, tmp_path / "v2", peft_config=LoraConfig(r=2, target_modules=["q_proj"]))
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "adapter")
    assert vocabx("export", tmp_path / "adapter", "--format", "merged", "-o", tmp_path / "merged")[0] == 0
    ids = torch.arange(len(trainer.processing_class))[None, -20:]
    for name in ("v2", "merged"):
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / name)(ids).logits
        torch.testing.assert_close(logits, trainer.model.eval()(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("began_with", [{}, {"disabled_steps": ["growth"]}, {"max_macros": 0}])
def test_a_run_resumes_with_the_vocabulary_that_it_began_with(began_with, v1, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2}
    retrainer(v1, tmp_path / "whole", options=began_with, settings=settings).train()
    retrainer(v1, tmp_path / "resumed", settings=settings).train(str(tmp_path / "whole" / "checkpoint-2"))
    whole, resumed = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert_valid(tmp_path / "resumed")


def test_prose_is_learnt_without_macros_first_and_judged_against_that_control(tmp_path):
    settings = {"max_steps": 100, "per_device_train_batch_size": 8, "logging_steps": 500}
    rows = toys.completions(requests(200))
    old_rows = [row for row in rows if "parser" in row["prompt"][0]["content"]]
    v1 = first_version(tmp_path / "v1", rows=old_rows, **settings | {"max_steps": 40})
    retrainer(v1, tmp_path / "v2", rows, settings=settings).train()
    for topic, wordings in WORDINGS.items():
        text, n_tokens = written(tmp_path / "v2", topic)
        control_text, n_control = written(tmp_path / "v2-control", topic)
        assert text == control_text == wordings[0]
        assert n_tokens < n_control / 3
    old, new = (AutoTokenizer.from_pretrained(tmp_path / name).get_vocab() for name in ("v1", "v2"))
    assert old.items() < new.items()
    assert stored_report(str(tmp_path / "v2")).evaluation["verdict"] != "worse"
    assert_valid(tmp_path / "v2")
    assert_valid(tmp_path / "v2-control")


def test_adapt_grows_a_vocabulary_and_trains_a_control_without_its_macros(v1, tmp_path, vocabx):
    data = toys.write_examples(tmp_path / "next.jsonl", NEXT_MONTH)
    code, _, err = vocabx("adapt", "--model", v1, "--data", data, "-o", tmp_path / "v2", "--control")
    assert code < 2, err
    old, new, control = map(AutoTokenizer.from_pretrained, (v1, tmp_path / "v2", tmp_path / "v2-control"))
    assert old.get_vocab().items() < new.get_vocab().items()
    assert control.get_vocab() == old.get_vocab()
    assert len(texts_of_tokens(control, NEXT_MONTH[0])) > 2 * len(texts_of_tokens(new, NEXT_MONTH[0]))
    assert stored_report(str(tmp_path / "v2")).evaluation
