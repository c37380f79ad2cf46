"""Every command that writes, killed at each of its steps and run on a full disk."""

import shutil
import tempfile
from pathlib import Path

import pytest
import toys
from toys import contents
from trainers import config, sft

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.folders import writing
from vocabx_hf.model import saving
from vocabx_hf.publish import rendering

STORED = Path(__file__).parents[1] / "data" / "format_1"
FULL_DISK = "I/O error: No space left on device (os error 28)"
COMMANDS = {
    "build": "build --model {base} --data {data} -o {out} --overwrite",
    "adapt": "adapt --model {base} --data {data} -o {out} --epochs 0.05 --overwrite",
    "distill": "distill --model {base} --data {data} -o {out} --epochs 0.05 --max-new-tokens 2 --overwrite",
    "demo": "demo --model {base} --rows 10 -o {out} --no-control --overwrite",
    "sft": "sft --model_name_or_path {base} --dataset_name {data.parent} --output_dir {out} --max_steps 1 "
    "--save_strategy no --use_cpu --bf16 false --report_to none",
    "merge": "export {stored}/adapter --format merged --base {stored}/swapped -o {out} --overwrite",
    "repair": "repair {out} --from {adapted}",
    "evaluate": "evaluate --control {base} --adapted {out} --data {data} --max-new-tokens 2",
    "bench": "bench --control {base} --adapted {out} --data {data} --requests 1 --repeats 1 --max-tokens 2",
}
TRAINING = ("adapt", "distill", "demo", "sft", "merge")


def fail(*_):
    raise RuntimeError(FULL_DISK)


def states_left_by_kills(folder, monkeypatch, read=contents):
    """What the folder holds just before each step that changes a file is what a kill there would leave."""
    left = []
    for holder, name in (Path, "rename"), (Path, "replace"), (Path, "unlink"), (shutil, "rmtree"):
        step = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *a, step=step, **k: left.append(read(folder)) or step(*a, **k))
    return left


def copy_with_drafts(folder):
    place = Path(tempfile.mkdtemp(dir=folder.parent))
    for path in (folder, *folder.parent.glob(f".{folder.name}.*")):
        shutil.copytree(path, place / path.name)
    return place / folder.name


@pytest.mark.usefixtures("bench_in_process")
@pytest.mark.parametrize("command", COMMANDS)
def test_the_folder_is_the_old_one_or_the_new_one(command, vocabx, base_folder, adapted_folder, tmp_path, monkeypatch):
    out = shutil.copytree(adapted_folder, tmp_path / "out")
    (out / "notes.txt").write_text("Mine")
    (tmp_path / "data").mkdir()
    data = toys.write_examples(tmp_path / "data" / "train.jsonl", toys.tickets(30))
    places = {"base": base_folder, "data": data, "out": out, "adapted": adapted_folder, "stored": STORED}
    words, old = COMMANDS[command].format(**places).split(), contents(out)

    with monkeypatch.context() as patch:
        # A trained model outlives a card that cannot be written, so for those it is the weights that fail.
        patch.setattr(*((saving, "_join_into_shards") if command in TRAINING else (rendering, "write_card")), fail)
        code, _, error = vocabx(*words)
    assert (code, "The disk is full" in error, contents(out)) == (2, True, old)

    with monkeypatch.context() as patch:
        killed = states_left_by_kills(out, patch, copy_with_drafts)
        assert vocabx(*words)[0] in (0, 1)
    new, left = contents(out), []
    for folder in killed:
        state = contents(folder)
        if command in TRAINING and "config.json" in state:  # If a model loads, all its files are of one run.
            files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
            assert any(all(state[name] == whole[name] for name in files) for whole in (old, new))
        writing.clear_drafts(folder)  # As the next write does.
        left.append(contents(folder))
    assert len(left) > 5 and new != old and new["notes.txt"] == b"Mine"
    if command == "sft":  # The callback saves the model first, and then draws and judges it.
        old, new, *left = (
            {name: data for name, data in state.items() if not name.endswith((".html", ".svg", ".md", "report.json"))}
            for state in (old, new, *left)
        )
    assert all(state in (old, new) for state in left)


def test_a_gguf_file_is_whole_and_never_beside_another_models_modelfile(vocabx, base_folder, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_text("An older model")
    (tmp_path / "Modelfile").write_text("Its template")
    words = "export", base_folder, "--format", "gguf", "-o", tmp_path / "model.gguf", "--overwrite"
    old = contents(tmp_path)

    with monkeypatch.context() as patch:
        patch.setattr("gguf.GGUFWriter.write_tensor_data", fail)
        code, _, error = vocabx(*words)
    assert (code, "The disk is full" in error, contents(tmp_path)) == (2, True, old)

    left = states_left_by_kills(tmp_path, monkeypatch)
    assert vocabx(*words)[0] == 0
    new = contents(tmp_path)
    whole = [(each["model.gguf"], text) for each in (old, new) for text in (each["Modelfile"], None)]
    assert len(left) > 2 and new != old
    assert all((state["model.gguf"], state.get("Modelfile")) in whole for state in left)


@pytest.mark.parametrize("length", [None, 0, 100], ids=["no state", "an empty state", "half a state"])
def test_training_resumes_from_the_last_checkpoint_that_is_whole(length, base_folder, tmp_path):
    def trainer():
        args = config(tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
        return sft(str(base_folder), None, toys.tickets(30), args, callbacks=[VocabXCallback()])

    with pytest.raises(VocabXError, match="no whole checkpoint"):
        (first := trainer()).train(resume_from_checkpoint=True)
    first.train()
    weights, cut = (tmp_path / "model.safetensors").read_bytes(), tmp_path / "checkpoint-2"
    (cut / "optimizer.pt").write_bytes(b"PK")
    state = cut / "trainer_state.json"
    state.unlink() if length is None else state.write_bytes(state.read_bytes()[:length])

    trainer().train(resume_from_checkpoint=True)
    assert (tmp_path / "model.safetensors").read_bytes() == weights
