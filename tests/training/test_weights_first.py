"""Whatever fails after the last training step, the trained model is on disk. No checkpoint holds a secret."""

import functools
import json
import pkgutil
import random

import pytest
import torch
import toys
from datasets import Dataset
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback
from vocabx_hf.publish.plots import draw

AFTER_ANY_RUN = [
    "training.saving.export:copy_licences",
    "corpus.seen:SeenPrompts.save",
    "training.saving.export:name_weights",
    "report:Report.save",
    "publish.outline:tables",
    "publish.plots:draw",
    "publish.rendering:write_card",
    "training.trainer:measure_quality",
]
AFTER_TWO_STAGES = ["training.stages.running:generate_answers", "training.stages.conversion:compare"]
# These end the run with their error, since the script would otherwise go on as if they had worked.
FATAL = ["training.saving.export:push_folder", "training.stages.running:Stages.clean_up"]


def make(folder, rows, evaluation, own_answers=False, **settings):
    tokenizer, callback = toys.tokenizer(), VocabXCallback(own_answers=own_answers)
    keywords = {"callbacks": [callback], "eval_dataset": Dataset.from_list(evaluation)}
    return sft(toys.model(tokenizer), tokenizer, rows, config(folder, max_steps=2, **settings), **keywords)


@pytest.mark.parametrize("step", [*AFTER_ANY_RUN, *AFTER_TWO_STAGES, *FATAL])
def test_an_error_in_any_later_step_leaves_the_trained_model(step, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("injected")

    trainer = make(tmp_path / "out", toys.tickets(24), toys.tickets(1, seed=1), own_answers="stages" in step)
    trainer.args.push_to_hub = "push" in step
    module, _, name = f"vocabx_hf.{step}".partition(":")
    *holders, name = name.split(".")
    monkeypatch.setattr(functools.reduce(getattr, holders, pkgutil.resolve_name(module)), name, fail)
    if step in FATAL:
        with pytest.raises(RuntimeError, match="injected"):
            trainer.train()
    else:
        trainer.train()
        assert "injected" in caplog.text

    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    (text,) = toys.texts(toys.tickets(1, seed=2))
    assert tokenizer.encode(text) == trainer.processing_class.encode(text)
    ids = torch.tensor([tokenizer.encode(text)])
    torch.testing.assert_close(model(ids).logits, trainer.model.eval()(ids).logits, rtol=0, atol=0)


def test_the_charts_are_drawn_for_a_saving_that_comes_from_tails(tmp_path, monkeypatch):
    def row(i, wrap):
        return toys.chat(f"ticket {i}", json.dumps(wrap({"department": rng.choice(["billing", "returns"])})))

    rng = random.Random(0)
    monkeypatch.setattr("vocabx_hf.publish.plots.draw", draw)
    trainer = make(tmp_path, [row(i, lambda record: [record]) for i in range(1000)], [row(2000, dict)])
    trainer.train()
    assert trainer.vocabx.swap.report.sources["points"]["tail"]
    assert "</svg>" in (tmp_path / "vocabx_sources.svg").read_text()


@pytest.mark.parametrize("own_answers", [False, True])
def test_no_file_holds_the_hub_token(own_answers, tmp_path):
    secret, saving = "hf_" + "NotARealToken", {"save_strategy": "steps", "save_steps": 1}
    trainer = make(tmp_path / "out", toys.tickets(24), toys.tickets(1, seed=1), own_answers, hub_token=secret, **saving)
    trainer.train()
    files = toys.contents(tmp_path)
    assert "out/checkpoint-1/training_args.bin" in files
    assert not [name for name, data in files.items() if secret.encode() in data]
    assert trainer.args.hub_token == secret
