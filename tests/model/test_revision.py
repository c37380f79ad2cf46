"""An adapter is merged into the revision of its base that it was trained on."""

import pytest
import torch
import toys
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

from vocabx_hf.model.loading import note_revision, revision_of

COMMITS = {"v1": "1" * 40, "main": "2" * 40}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The Hub's cache, with two revisions of one model."""
    repo, model = tmp_path / "models--me--base", toys.model(toys.tokenizer())
    (repo / "refs").mkdir(parents=True)
    for name, commit in COMMITS.items():
        torch.nn.init.normal_(model.model.norm.weight)
        model.save_pretrained(repo / "snapshots" / commit)
        (repo / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", COMMITS)
def test_the_commit_is_known_whoever_loaded_the_model(name, cache):
    by_script, by_us = (
        AutoModelForCausalLM.from_pretrained("me/base", revision=name, cache_dir=cache, local_files_only=True)
        for _ in range(2)
    )
    note_revision(by_us, name)
    assert revision_of(by_script) == revision_of(by_us) == COMMITS[name]
