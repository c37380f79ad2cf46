"""What we rely on in TRL and transformers beyond their documented names."""

import inspect
from pathlib import Path

import pytest
import toys
from datasets import Dataset
from trainers import config, sft
from transformers import Trainer, TrainingArguments
from trl import SFTTrainer

from vocabx_hf import VocabXError
from vocabx_hf.training import upstream
from vocabx_hf.training.trainer import VocabXMixin


@pytest.fixture
def trainer(tmp_path):
    tokenizer = toys.tokenizer()
    return sft(toys.model(tokenizer), tokenizer, toys.tickets(4), config(tmp_path))


def test_the_collator_and_the_preparation_are_those_that_training_uses(trainer):
    prepared = upstream.prepare_dataset(trainer, Dataset.from_list(toys.tickets(4)), False, None, "train")
    assert list(prepared) == list(trainer.train_dataset)
    batch = upstream.collator_of(trainer)([prepared[0]])
    assert batch["input_ids"].tolist() == [prepared[0]["input_ids"]]


def test_trls_trainers_have_tags_and_transformers_has_none(trainer, tmp_path):
    assert {"trl", "sft"} <= upstream.card_tags(trainer)
    assert upstream.card_tags(Trainer(trainer.model, TrainingArguments(tmp_path, use_cpu=True))) == set()


def test_the_name_of_a_config_of_trls_becomes_its_file():
    flag, file, *rest = upstream.with_accelerate_config(["--num_processes", "2", "--accelerate_config", "fsdp2"])
    assert (flag, rest) == ("--config_file", ["--num_processes", "2"])
    assert "fsdp_version: 2" in Path(file).read_text()
    with pytest.raises(VocabXError, match="fsdp9 is neither"):
        upstream.with_accelerate_config(["--accelerate_config", "fsdp9"])


def test_one_gpu_of_several_is_used(trainer):
    trainer.args._n_gpu = 4
    upstream.use_one_gpu(trainer.args)
    assert trainer.args.n_gpu == 1


@pytest.mark.parametrize("name", ["get_batch_samples", "save_model", "push_to_hub"])
def test_the_mixin_takes_its_arguments_in_upstreams_order(name):
    ours, theirs = (
        [
            each.name
            for each in inspect.signature(getattr(kind, name)).parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        for kind in (VocabXMixin, SFTTrainer)
    )
    assert ours[: len(theirs)] == theirs
