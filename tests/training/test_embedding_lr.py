"""The new embeddings' own learning rate. Adam's first step moves each weight by its rate, which lets a test read it."""

import json

import pytest
import torch
import toys
from peft import LoraConfig
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from vocabx_hf import VocabXCallback, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.model.remap import embedding_parameters
from vocabx_hf.training.embeddings.learning_rate import INPUT_DISTANCE, LOGIT_DISTANCE

ROWS = toys.tickets(60)
RATE = 1e-4


def trainer_for(folder, model, tokenizer, peft_config=None, **settings):
    args = config(folder, **{"max_steps": 1, "learning_rate": RATE} | settings)
    return sft(
        model,
        tokenizer,
        ROWS,
        args,
        peft_config=peft_config,
        callbacks=[VocabXCallback(vocab_size=1024, own_answers=False)],
    )


def base(**changes):
    tokenizer = toys.tokenizer()
    return toys.model(tokenizer, **changes), tokenizer


def rates(trainer, model):
    """For each table, how far its kept rows moved, and its new ones."""
    old, vocab = toys.tokenizer().get_vocab(), trainer.processing_class.get_vocab()
    new = torch.tensor([token not in old for token in sorted(vocab, key=vocab.get)])
    before = [table.detach().clone() for table in embedding_parameters(model)]
    trainer.train()
    steps = [(table.detach() - was).abs() for table, was in zip(embedding_parameters(model), before, strict=True)]
    return [float(step[rows].max()) for step in steps for rows in (~new, new)]


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2, target_modules="all-linear")], ids=["full", "lora"])
def test_new_input_embeddings_alone_get_a_rate_set_by_the_kept_ones_spread(lora, tmp_path):
    model, tokenizer = base(tie_word_embeddings=False)
    spread = float(model.get_input_embeddings().weight.detach().std())
    kept_input, new_input, kept_head, _ = rates(trainer_for(tmp_path, model, tokenizer, lora), model)
    assert max(kept_input, kept_head) < 1.1 * RATE
    assert new_input == pytest.approx(INPUT_DISTANCE * spread, rel=0.1)


@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (30, 0), (1, 100)])
def test_a_step_moves_the_new_logits_as_far_whatever_the_hidden_states_scale_and_mean(scale, mean, tmp_path):
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer, "gpt_neox", tie_word_embeddings=False)
    norm, head = model.base_model.final_layer_norm, model.get_output_embeddings()
    with torch.no_grad():
        norm.weight *= scale
        norm.bias += mean
        head.weight -= head.weight.mean(dim=1, keepdim=True)  # So the mean alone changes no logit.
    trainer = trainer_for(tmp_path, model, tokenizer, learning_rate=1e-3)
    old = toys.tokenizer().get_vocab()
    new = [i for token, i in tokenizer.get_vocab().items() if token not in old]
    hidden = model.base_model(torch.tensor([trainer.train_dataset[0]["input_ids"]])).last_hidden_state[0].detach()
    before = head.weight[new].detach().clone()
    trainer.train()
    moved = float((hidden @ (head.weight[new].detach() - before).T).abs().max())
    assert LOGIT_DISTANCE / 4 < moved < 2 * LOGIT_DISTANCE


def test_a_retry_after_running_out_of_memory_does_not_boost_twice(tmp_path):
    model, tokenizer = base(tie_word_embeddings=False)
    spread = float(model.get_input_embeddings().weight.detach().std())
    trainer = trainer_for(tmp_path, model, tokenizer, auto_find_batch_size=True)
    errors, step = [torch.OutOfMemoryError("CUDA out of memory.")], trainer.training_step

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        return step(*arguments)

    trainer.training_step = failing_once
    assert rates(trainer, model)[1] == pytest.approx(INPUT_DISTANCE * spread, rel=0.1)
    assert not errors


@pytest.mark.parametrize("damaged", [False, True])
def test_the_user_is_told_if_the_swapped_model_is_damaged(damaged, tmp_path, caplog):
    tokenizer = toys.tokenizer()
    trainer = trainer_for(tmp_path, model := toys.model(tokenizer, "phi", tie_word_embeddings=False), tokenizer)
    model.lm_head.bias.data[tokenizer.encode('{"queue": "')] += 20 * damaged
    trainer.train()
    assert ("looks damaged: where a kept token is due, the new ones take 100%" in caplog.text) == damaged
    assert ("looks damaged" in caplog.text) == damaged


def test_a_quoted_decision_starts_from_its_value():
    model, tokenizer = base(tie_word_embeddings=False)
    old = model.lm_head.weight.detach().clone()
    examples = [toys.chat(f"Case {i}", json.dumps({"kind": ["parser", None][i % 2]})) for i in range(60)]
    new = VocabXTokenizerTrainer(tokenizer).train_from_iterator(examples)
    resize_and_remap_embeddings(model, tokenizer, new)
    assert torch.equal(model.lm_head.weight[new.convert_tokens_to_ids('Ġ"parser"')], old[tokenizer.vocab["parser"]])


def test_half_precision_does_not_round_their_step_away(tmp_path):
    model, tokenizer = base(tie_word_embeddings=True)
    trainer = trainer_for(tmp_path, model.bfloat16(), tokenizer, learning_rate=2e-5)
    token = tokenizer.convert_tokens_to_ids(tokenizer.tokenize('{"queue": "')[0])
    before = model.lm_head.weight[token].detach().clone()
    trainer.train()
    assert (model.lm_head.weight[token] != before).all()


def test_a_swapped_folder_has_the_higher_rate_in_its_first_run_only(tmp_path):
    model, tokenizer = base(tie_word_embeddings=True)
    new = VocabXTokenizerTrainer(tokenizer, vocab_size=1024).train_from_iterator(ROWS)
    for part in (resize_and_remap_embeddings(model, tokenizer, new), new):
        part.save_pretrained(tmp_path / "0")
    found = []
    for run in range(2):
        model, tokenizer = (kind.from_pretrained(tmp_path / str(run)) for kind in (AutoModelForCausalLM, AutoTokenizer))
        found.append(rates(trainer_for(tmp_path / str(run + 1), model, tokenizer), model)[1])
    assert found[0] > 20 * RATE
    assert found[1] == pytest.approx(RATE, rel=0.1)
    assert "untrained_rows" not in json.loads((tmp_path / "1" / "config.json").read_text())["vocabx"]


def test_another_optimizer_is_left_alone_and_the_user_told(tmp_path, caplog):
    model, tokenizer = base(tie_word_embeddings=True)
    assert max(rates(trainer_for(tmp_path, model, tokenizer, optim="sgd"), model)) < RATE
    assert "learn no faster" in caplog.text


def test_an_interrupted_step_leaves_the_new_embeddings_as_they_were(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, tokenizer = base(tie_word_embeddings=True)
    trainer = trainer_for(tmp_path, model, tokenizer)
    before = model.lm_head.weight.detach().clone()
    monkeypatch.setattr(torch.optim.AdamW, "_init_group", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert torch.equal(model.lm_head.weight, before)


def test_a_trainer_with_no_labelled_ids_raises_the_rate_of_a_tied_matrix(adapted_folder, tmp_path):
    model, tokenizer = (kind.from_pretrained(adapted_folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    rows = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["completion"]}
        for row in toys.completions(toys.tickets(8))
    ]
    args = config(tmp_path, DPOConfig, learning_rate=1e-6)
    trainer = sft(model, tokenizer, rows, args, DPOTrainer, callbacks=[VocabXCallback()])
    rates = trainer.vocabx.embedding_lr
    rates.prepare()
    assert [plan.distance > 0 for plan in rates._plans] == [True]
