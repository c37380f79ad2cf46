"""What a GPU would show, met on a CPU with a stand-in."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import toys
from datasets import Dataset
from trainers import config, sft
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.measure.backends import Batch, Completion
from vocabx_hf.measure.price_fit import fit_seconds
from vocabx_hf.model import head
from vocabx_hf.model.hardware import backing_off
from vocabx_hf.options import FinetuneConfig
from vocabx_hf.training.embeddings.learning_rate import _Boost, _Plan
from vocabx_hf.training.embeddings.optimizer_rows import Rows
from vocabx_hf.training.recipes.finetune import check_fits

ROWS = toys.completions(toys.tickets(40))


def test_an_attention_that_takes_only_half_precision_is_probed_taught_calibrated_and_scored(tmp_path, caplog):
    def half_only(module, query, *others, **keywords):
        assert torch.is_autocast_enabled("cpu")
        return sdpa_attention_forward(module, query, *others, **keywords)

    AttentionInterface.register("half_only", half_only)
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer)
    model.config._attn_implementation = "half_only"
    held_out = Dataset.from_list(toys.completions(toys.tickets(2, seed=1)))
    callback = VocabXCallback(teacher=model)
    sft(model, tokenizer, ROWS, config(tmp_path, bf16=True), callbacks=[callback], eval_dataset=held_out).train()
    assert callback.report.quality and "could not be scored" not in caplog.text


def test_a_scheduler_that_starts_at_0_and_names_no_peak_keeps_the_new_rows_rate(tmp_path):
    tokenizer = toys.tokenizer()
    trainer = sft(
        toys.model(tokenizer), tokenizer, ROWS, config(tmp_path, learning_rate=1e-5), callbacks=[VocabXCallback()]
    )
    rates = trainer.vocabx.embedding_lr
    rates.prepare()
    rates.on_train_begin(
        trainer.args, SimpleNamespace(max_steps=10), None, torch.optim.AdamW(trainer.model.parameters(), 0)
    )
    assert [boost.factor > 10 for boost in rates._boosts] == [True]


def test_small_steps_on_bfloat16_rows_add_up():
    matrix = torch.nn.Parameter(torch.ones(4, 8, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW([matrix], 1e-5, weight_decay=0)
    boost = _Boost(_Plan(0, None), Rows(matrix, torch.tensor([1])), factor=50)
    optimizer.register_step_pre_hook(boost.before_step)
    optimizer.register_step_post_hook(boost.after_step)
    for _ in range(200):
        matrix.grad = torch.ones_like(matrix)
        with torch.no_grad():
            optimizer.step()
    assert float(matrix.detach()[1, 0]) == pytest.approx(1 - 200 * 50 * 1e-5, abs=0.01)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite"])
def test_the_teachers_loss_in_chunks_has_the_same_value_and_gradients(model_type, tmp_path, monkeypatch):
    tokenizer = toys.tokenizer()
    changes = {"gemma2": {"final_logit_softcapping": 0.3}, "granite": {"logits_scaling": 4}}.get(model_type, {})
    model = toys.model(tokenizer, model_type, **changes)
    trainer = sft(model, tokenizer, ROWS, config(tmp_path, max_steps=1), callbacks=[VocabXCallback(teacher=model)])
    trainer.train()
    batch, found = trainer.data_collator([trainer.train_dataset[i] for i in range(3)]), []
    for n_logits in (1 << 25, 7 * len(tokenizer)):
        monkeypatch.setattr(head, "_LOGITS_AT_ONCE", n_logits)
        loss = trainer.compute_loss(model.train(), batch)
        found.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_a_batch_that_does_not_fit_is_halved():
    def work(items):
        if len(items) > 2:
            raise torch.OutOfMemoryError
        return [-item for item in items]

    assert backing_off(work, range(7)) == [-item for item in range(7)]


def test_a_run_that_cannot_fit_names_the_flag_that_would(monkeypatch):
    model = toys.model(toys.tokenizer())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for n_bytes_a_weight, flag in ((8, "--lora-rank"), (2, "--load-in-4bit")):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda n=n_bytes_a_weight: (0, n * model.num_parameters()))
        with pytest.raises(VocabXError, match=flag):
            check_fits(model, FinetuneConfig())


@pytest.mark.parametrize("batch_size", [1, 16])
def test_prices_are_fitted_on_an_engine_with_a_cost_for_each_step(batch_size):
    step, prompt_token, generator = 0.01, 1e-5, random.Random(0)

    def run(requests):
        done = [Completion("complete", "x", len(each.prompt.split()), 0, each.max_tokens) for each in requests]
        seconds = step * requests[0].max_tokens + prompt_token * sum(each.n_prompt_tokens for each in done)
        return Batch(seconds * generator.gauss(1, 0.03), done)

    engine, truth = SimpleNamespace(run=run, head_row_seconds=lambda _: None), step / batch_size / prompt_token
    fits = [fit_seconds(engine, batch_size, 100) for _ in range(100)]
    assert sum(math.isclose(fit["answer_token"] / fit["prompt_token"], truth, abs_tol=truth / 4) for fit in fits) >= 95
