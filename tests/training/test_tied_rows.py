"""How a tied model's new rows start."""

import pytest
import torch
import toys
from peft import LoraConfig
from trainers import config, sft

from vocabx_hf import VocabXCallback, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.model.remap import new_ids
from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.embeddings.tied_rows import blend

pytestmark = pytest.mark.usefixtures("no_calibration")
ROWS = toys.tickets(60)


def test_a_row_scores_as_its_first_piece_and_reads_as_its_last():
    torch.manual_seed(0)
    first, last = torch.randn(2, 8, 256)
    states = torch.randn(600, 16) @ torch.randn(16, 256) + 0.1 * torch.randn(600, 256)
    rows, unseen = blend(first, last, states[:512]), states[512:]
    assert (unseen @ (rows - first).T).norm() < 0.1 * (unseen @ first.T).norm()
    assert torch.cosine_similarity(rows, last).mean() > 0.75


def run(folder, model, tokenizer, peft_config=None, **options):
    """The input rows before and after a step that moves nothing, and the ids of the macros."""
    args = config(folder, max_steps=1, learning_rate=0)
    trainer = sft(model, tokenizer, ROWS, args, peft_config=peft_config, callbacks=[VocabXCallback(**options)])
    ids = torch.arange(len(tokenizer))
    macros = sorted(set(Pieces(tokenizer).of_macros) & set(new_ids(model)))
    before = trainer.model.get_input_embeddings()(ids).detach().clone()
    trainer.train()
    return before, trainer.model.get_input_embeddings()(ids).detach(), macros


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2, target_modules="all-linear")], ids=["full", "lora"])
def test_a_tied_models_macros_start_nearer_their_last_piece_and_kept_rows_stay(lora, tmp_path):
    tokenizer, old = toys.tokenizer(), toys.tokenizer().get_vocab()
    before, after, macros = run(tmp_path, toys.model(tokenizer, tie_word_embeddings=True), tokenizer, lora)
    pieces = Pieces(tokenizer)
    last = before[[pieces.stripped(pieces.bytes_of(i))[-1] for i in macros]]
    assert torch.cosine_similarity(after[macros], last).mean() > torch.cosine_similarity(before[macros], last).mean()
    kept = [i for token, i in tokenizer.get_vocab().items() if token in old]
    assert torch.equal(after[kept], before[kept])


@pytest.mark.parametrize("case", ["untied", "swapped already", "fvt"])
def test_other_models_rows_are_left_alone(case, tmp_path):
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer, tie_word_embeddings=case != "untied")
    if case == "swapped already":
        new = VocabXTokenizerTrainer(tokenizer).train_from_iterator(ROWS)
        model, tokenizer = resize_and_remap_embeddings(model, tokenizer, new), new
    before, after, _ = run(tmp_path, model, tokenizer, **({"method": "fvt"} if case == "fvt" else {}))
    assert torch.equal(after, before)
