"""An export is whole or absent, wherever it is stopped."""

import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import toys
from trainers import config, sft

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.folders import writing

NAMES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocabx_report.json")


def export(folder, content):
    with writing.atomic_folder(folder) as draft:
        for name in NAMES:
            (draft / name).write_text(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_kill_leaves_no_mixture_and_the_next_export_clears_up(tmp_path, monkeypatch):
    export(folder := tmp_path / "out", "old")
    (folder / "checkpoint-1").mkdir()
    (folder / "checkpoint-1" / "config.json").write_text("kept")
    counter = itertools.count()

    def copying_first(step):
        """The copy is what a kill just before this step would leave."""
        return lambda *a, **k: (
            shutil.copytree(folder, tmp_path / "killed" / str(next(counter)) / "out") and step(*a, **k)
        )

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        export(folder, "new")
    killed = list(tmp_path.glob("killed/*/out"))
    assert len(killed) > 2 * len(NAMES)
    for left in killed:
        found = contents(left)
        assert len(set(found.values())) <= 1
        assert "config.json" not in found or found.keys() == set(NAMES)
        export(left, "next")
        assert sorted(path.name for path in left.iterdir()) == ["checkpoint-1", *NAMES]
        assert (left / "checkpoint-1" / "config.json").read_text() == "kept"


def test_ctrl_c_while_the_files_move_still_finishes_the_move(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(Path, "replace", stock)
        raise KeyboardInterrupt

    export(tmp_path, "old")
    stock = Path.replace
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, "new")
    assert contents(tmp_path) == dict.fromkeys(NAMES, b"new")


def test_a_live_draft_is_not_cleared(tmp_path):
    with writing.atomic_folder(tmp_path) as draft:
        export(tmp_path, "other")
        (draft / "config.json").write_text("mine")
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_a_lock_keeps_others_out_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), writing.lock_output(tmp_path / "out"):
        for _ in range(2):  # A run that is refused must not remove the holder's file.
            with pytest.raises(VocabXError, match="Another run"), writing.lock_output(tmp_path / "out"):
                pass
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())


def test_a_run_that_opened_the_file_of_a_lock_that_has_ended_does_not_join_the_next(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    flock = fcntl.flock

    def after_the_lock_changes_hands(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        holder.close()
        holder.enter_context(writing.lock_output(tmp_path))
        flock(*arguments)

    with ExitStack() as holder:
        holder.enter_context(writing.lock_output(tmp_path))
        monkeypatch.setattr(fcntl, "flock", after_the_lock_changes_hands)
        with pytest.raises(VocabXError, match="Another run"), writing.lock_output(tmp_path):
            pass
        assert fcntl.flock is flock


def test_a_full_disk_during_the_callbacks_export_leaves_the_earlier_model(adapted_folder, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    folder, tokenizer = shutil.copytree(adapted_folder, tmp_path / "out"), toys.tokenizer()
    args = config(folder, save_strategy="steps", save_steps=3)
    trainer = sft(toys.model(tokenizer), tokenizer, toys.tickets(60), args, callbacks=[VocabXCallback()])
    monkeypatch.setattr("vocabx_hf.model.saving._join_into_shards", fail)
    with pytest.raises(OSError, match="No space"):
        trainer.train()
    assert contents(folder) == contents(adapted_folder)
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["checkpoint-3"]
