"""A calibrated head writes the likeliest word, although its macros share that word's probability."""

import copy
import random
import shutil

import pytest
import torch
import toys
from peft import LoraConfig
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXError, calibrate_head
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.training.embeddings import head_calibration
from vocabx_hf.training.labels import Labeller

# " the" starts 60% of the answers, and is in three macros. " a" starts 40%, and is in one.
ANSWERS = [" the file is a list", " the value is not set", " the parser has no help", *[" a string of options"] * 2]


def rows(n=400):
    generator = random.Random(0)
    return [{"prompt": f"{generator.getrandbits(14)}:", "completion": ANSWERS[i % 5]} for i in range(n)]


def train(folder, peft_config=None, **changes):
    tokenizer, callback = toys.tokenizer(), VocabXCallback(vocab_size=1024, protect="none")
    args = config(folder, max_steps=80, per_device_train_batch_size=16, logging_steps=100)
    sft(
        toys.model(tokenizer, **changes), tokenizer, rows(), args, callbacks=[callback], peft_config=peft_config
    ).train()
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def first_words(model, tokenizer):
    """What greedy decoding starts with, after new prompts."""
    ids = tokenizer([f"{number}:" for number in range(20_000, 20_040)], return_tensors="pt")["input_ids"]
    return [tokenizer.decode([i]).split()[0] for i in model(ids).logits[:, -1].argmax(dim=1).tolist()]


@pytest.fixture(scope="module")
def uncalibrated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vocabx_hf.training.trainer.calibrate", lambda *_, **__: None)
        folder = tmp_path_factory.mktemp("uncalibrated")
        return folder, *train(folder, tie_word_embeddings=False)


@pytest.mark.parametrize(
    "settings",
    [{}, {"model_type": "phi", "tie_word_embeddings": False}, {"peft_config": LoraConfig(target_modules="all-linear")}],
    ids=["tied", "untied with a bias", "LoRA"],
)
def test_the_callbacks_model_starts_with_the_likeliest_word(settings, tmp_path):
    assert first_words(*train(tmp_path, **settings)).count("the") >= 36


def test_calibrating_mends_the_choice_changes_only_macros_rows_and_twice_is_once(uncalibrated):
    _, model, tokenizer = uncalibrated
    calibrated = copy.deepcopy(model)
    calibrate_head(calibrated, tokenizer, rows())
    assert first_words(model, tokenizer).count("the") < 10
    assert first_words(calibrated, tokenizer).count("the") >= 36

    once, before = copy.deepcopy(calibrated.state_dict()), model.state_dict()
    assert [name for name in once if not once[name].equal(before[name])] == ["lm_head.weight"]
    changed = (once["lm_head.weight"] != before["lm_head.weight"]).any(dim=1).nonzero()[:, 0].tolist()
    assert {tokenizer.decode([i]) for i in changed} <= set(ANSWERS)
    calibrate_head(calibrated, tokenizer, rows())
    torch.testing.assert_close(calibrated.state_dict(), once, rtol=0, atol=0)


def test_a_tied_head_holds_its_biases_in_a_shorter_direction(uncalibrated, monkeypatch):
    _, model, tokenizer = uncalibrated
    changes = []
    monkeypatch.setattr(head_calibration, "add_to_head", lambda _, ids, rows: changes.append(rows.norm()))
    for is_tied in (False, True):
        monkeypatch.setattr(head_calibration, "head_is_tied", lambda _, answer=is_tied: answer)
        calibrate_head(copy.deepcopy(model), tokenizer, rows())
    untied, tied = changes
    assert 0 < tied < untied


def test_the_command_calibrates_a_folder_in_place_and_leaves_it_sound(uncalibrated, vocabx, tmp_path):
    folder = shutil.copytree(uncalibrated[0], tmp_path / "model")
    data = toys.write_examples(tmp_path / "train.jsonl", rows())
    assert vocabx("calibrate", folder, "--data", data)[0] == 0
    assert first_words(AutoModelForCausalLM.from_pretrained(folder), uncalibrated[2]).count("the") >= 36
    assert_valid(folder)
    assert "calibrated already" in vocabx("calibrate", folder, "--data", data)[2]


def test_what_cannot_be_calibrated_is_refused(uncalibrated, adapted_folder, data_file, vocabx):
    _, model, tokenizer = uncalibrated
    with pytest.raises(VocabXError, match="base's vocabulary"):
        calibrate_head(model, toys.tokenizer(), rows())
    with pytest.raises(VocabXError, match="No example has an answer"):
        calibrate_head(model, tokenizer, [{"messages": [{"role": "user", "content": "Hi"}]}])
    assert "have not been trained" in vocabx("calibrate", adapted_folder, "--data", data_file)[2]


@pytest.mark.parametrize("seed", range(5))
def test_the_sample_is_the_first_examples_in_batches_of_bounded_size(seed):
    generator, labeller = random.Random(seed), Labeller(toys.tokenizer(), 200)
    lengths = [(generator.choice((1, 5, 300)), generator.choice((1, 3, 80))) for _ in range(100)]
    examples = [parse_example(toys.chat(f"{i}" + " file" * a, "Go" + " file" * b)) for i, (a, b) in enumerate(lengths)]

    def n_labels(batch):
        return int((labeller(batch)["labels"][:, 1:] >= 0).sum())

    batches = labeller.batches(examples, 32, 600)
    taken = sorted(examples.index(each) for batch in batches for each in batch)
    counts = [min(n_labels([examples[i]]), 32) for i in taken]
    assert taken == list(range(len(taken)))
    assert sum(counts[:-1]) < 600 <= sum(counts)
    assert len(batches) < len(taken)
    for batch in batches:
        assert labeller(batch)["input_ids"].numel() <= 200
        assert len(batch) == 1 or n_labels(batch) <= 32


def test_what_calibration_keeps_does_not_grow_with_the_data(uncalibrated, monkeypatch):
    _, model, tokenizer = uncalibrated
    monkeypatch.setattr(head_calibration, "_MAX_POSITIONS", 100)
    few, many = (head_calibration._sample(model, tokenizer, list(map(parse_example, rows(n)))) for n in (100, 1000))
    assert [each.shape for each in many] == [each.shape for each in few]
