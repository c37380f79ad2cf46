"""What a GPU would show, met on a CPU with a stand-in."""

import math
import os
import random
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import toys
from datasets import Dataset
from trainers import config, sft
from transformers import AttentionInterface, AutoConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.measure.backends import Batch, Completion, Engine, Request, Workload
from vocabx_hf.measure.backends.with_vllm import VllmBackend, block_size, cache_bytes
from vocabx_hf.measure.generation import generate
from vocabx_hf.measure.price_fit import fit_seconds
from vocabx_hf.model import head
from vocabx_hf.model.hardware import backing_off
from vocabx_hf.options import FinetuneConfig
from vocabx_hf.training import loading
from vocabx_hf.training.embeddings.learning_rate import _Boost, _Plan
from vocabx_hf.training.embeddings.sharding import Rows
from vocabx_hf.training.recipes.finetune import check_fits

ROWS = toys.completions(toys.tickets(40))


def test_an_attention_that_takes_only_half_precision_is_probed_taught_and_scored(tmp_path, caplog):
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
        toys.model(tokenizer),
        tokenizer,
        ROWS,
        config(tmp_path, learning_rate=1e-5),
        callbacks=[VocabXCallback(own_answers=False)],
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


def test_a_model_whose_logits_come_back_on_another_device_than_its_heads_is_probed():
    model, ids = toys.model(toys.tokenizer()), torch.arange(6)[None]
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.to("meta")))
    run = head.run_head(model, {"input_ids": ids, "labels": ids}, 100)
    assert [(each.device.type, len(each)) for each in run] == [("meta", 5)] * len(run)


def test_a_teacher_that_is_split_over_devices_is_never_moved(tmp_path):
    tokenizer = toys.tokenizer()
    teacher = toys.model(tokenizer)
    teacher.hf_device_map = {"model": 0, "lm_head": 1}
    teacher.to = teacher.cpu = lambda *_: pytest.fail("Its hooks would stay on the old devices.")
    callback = VocabXCallback(teacher=teacher, teacher_cache=tmp_path / "cache")
    sft(toys.model(tokenizer), tokenizer, ROWS, config(tmp_path / "out", max_steps=1), callbacks=[callback]).train()
    assert any((tmp_path / "cache").iterdir())


def test_decoding_and_the_teacher_run_without_cudnns_attention(tmp_path):
    tokenizer, allowed = toys.tokenizer(), []
    teacher = toys.model(tokenizer)
    teacher.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    generate(teacher, [[5, 6]], [0], 1)
    args = config(tmp_path, max_steps=1)
    sft(toys.model(tokenizer), tokenizer, ROWS, args, callbacks=[VocabXCallback(teacher=teacher)]).train()
    assert (len(allowed) > 1, any(allowed), torch.backends.cuda.cudnn_sdp_enabled()) == (True, False, True)


@pytest.fixture
def adapt(vocabx, base_folder, tmp_path):
    data = toys.write_examples(tmp_path / "data.jsonl", toys.tickets(20))
    return lambda: vocabx("adapt", "--model", base_folder, "--data", data, "--epochs", 1, "-o", tmp_path / "out")


def test_adapt_trains_on_one_of_several_gpus(adapt, monkeypatch):
    stock = SFTConfig.__post_init__

    def with_four_gpus(args):
        stock(args)
        args._n_gpu = 4

    monkeypatch.setattr(SFTConfig, "__post_init__", with_four_gpus)
    assert adapt()[0] == 0


def test_adapt_names_the_flags_when_the_gpus_memory_runs_out(adapt, monkeypatch):
    monkeypatch.setattr(SFTTrainer, "training_step", Mock(side_effect=torch.OutOfMemoryError))
    code, _, error = adapt()
    assert (code, "--lora-rank" in error) == (2, True)


def test_under_deepspeed_even_one_process_loads_without_a_device_map(base_folder, tmp_path, monkeypatch):
    args = config(tmp_path)
    args.use_cpu, args.deepspeed_plugin = False, Mock()
    monkeypatch.setattr(loading, "create_model_from_path", load := Mock(wraps=loading.create_model_from_path))
    loading.ensure_model(SimpleNamespace(model=str(base_folder), args=args, quantization_config=None))
    assert load.call_args.kwargs["device_map"] is None


def test_vllms_engine_has_room_for_an_image_and_for_a_hybrid_models_blocks(base_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", vllm := Mock())
    monkeypatch.setattr("os.environ", dict(os.environ))
    VllmBackend(str(base_folder), Engine("vllm"), Workload([Request("Hi", False, 4)], 1))
    assert vllm.LLM.call_args.kwargs["max_num_batched_tokens"] >= 2496  # A video of Gemma 4's.

    per_layer, hybrid = (AutoConfig.for_model(name) for name in ("gemma4_text", "qwen3_5_text"))
    assert cache_bytes(per_layer, 300, 16, 2) > 0
    assert block_size(hybrid) >= 528 > block_size(per_layer)  # vLLM's block for Qwen3.5.
