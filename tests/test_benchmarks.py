"""What the accuracy benchmark's figures rest on."""

import runpy
from pathlib import Path

import pytest
import torch
import toys
from trainers import config, sft
from trl import SFTTrainer

ROWS = toys.tickets(4)


@pytest.mark.parametrize("rows", [toys.completions(ROWS), [{"text": text} for text in toys.texts(ROWS)]])
def test_the_unpadded_trainer_has_the_stock_ones_loss_and_gradients(rows, tmp_path):
    unpadded = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "unpadded.py"))["UnpaddedTrainer"]
    tokenizer, found = toys.tokenizer(), []
    for make in (SFTTrainer, unpadded):
        trainer = sft(model := toys.model(tokenizer), tokenizer, rows, config(tmp_path), make)
        loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
        found.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*found)
