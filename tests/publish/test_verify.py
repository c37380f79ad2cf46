import json
import shutil

import pytest
import toys
from safetensors.torch import load_file, save_file

from vocabx_hf import VocabXTokenizerTrainer


@pytest.fixture
def folder(adapted_folder, tmp_path):
    return shutil.copytree(adapted_folder, tmp_path / "copy")


def edit(name, change):
    def damage(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return damage


def splits(spec):
    return spec["pre_tokenizer"]["pretokenizers"]


def swap_two_ids(spec):
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


def glue_header(spec):
    splits(spec)[0]["pattern"]["Regex"] = r"assistant\nYes"
    splits(spec)[1]["pattern"]["Regex"] = r"[\s\S]+"
    spec["model"]["vocab"]["assistantĊYes"] = spec["model"]["vocab"].pop("BillingDispute")


def cut_rows(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: tensor[:1000].clone() for name, tensor in weights.items()}, folder / "model.safetensors")


def change_weights(name, change):
    def damage(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights[f"model.{name}.weight"])
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return damage


DAMAGE = {
    "not finite": (6, change_weights("norm", lambda weights: weights[3].fill_(float("nan")))),
    "a weight blown up": (6, change_weights("norm", lambda weights: weights[3].fill_(-1e9))),
    "an embedding blown up": (6, change_weights("embed_tokens", lambda weights: weights[1000].mul_(1000))),
    "new embeddings left behind": (6, change_weights("layers.0.mlp.up_proj", lambda weights: weights.add_(0.001))),
    "no chat template": (7, lambda folder: (folder / "chat_template.jinja").unlink()),
    "no decoder": (1, edit("tokenizer.json", lambda spec: spec.update(decoder=None))),
    "no merges": (2, edit("tokenizer.json", lambda spec: spec["model"].update(merges=[], ignore_merges=False))),
    "header glued": (3, edit("tokenizer.json", glue_header)),
    "no cuts": (4, edit("tokenizer.json", lambda spec: splits(spec).pop(0))),
    "base class": (5, edit("tokenizer_config.json", lambda config: config.update(tokenizer_class="GPT2Tokenizer"))),
    "rebuilding model type": (5, edit("config.json", lambda config: config.update(model_type="qwen2"))),
    "old EOS id": (6, edit("generation_config.json", lambda config: config.update(eos_token_id=[1503]))),
    "other special as EOS": (6, edit("config.json", lambda config: config.update(eos_token_id=config["bos_token_id"]))),
    "old BOS id": (6, edit("tokenizer.json", lambda s: s["post_processor"]["special_tokens"]["<s>"].update(ids=[7]))),
    "base model": (
        6,
        lambda folder: toys.model(toys.tokenizer(), vocab_size=1024, pad_token_id=0).save_pretrained(folder),
    ),
    "rows cut": (6, cut_rows),
    "weights truncated": (6, lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 99)),
    "weights missing": (6, lambda folder: (folder / "model.safetensors").unlink()),
    "adapter beside": (6, lambda folder: (folder / "adapter_config.json").write_text("{}")),
    "ids swapped": (7, edit("tokenizer.json", swap_two_ids)),
    "another report": (7, edit("vocabx_report.json", lambda report: report.update(fingerprint="0"))),
}


def test_a_sound_folder_passes_all_seven(vocabx, adapted_folder):
    code, out, _ = vocabx("verify", adapted_folder)
    assert code == 0
    assert [line[:8] for line in out.splitlines()] == [f"ok    {number}." for number in range(1, 8)]


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_folder_fails_the_invariant_that_it_breaks(name, vocabx, folder):
    number, damage = DAMAGE[name]
    damage(folder)
    code, out, _ = vocabx("verify", folder, "--json")
    assert code == 1
    assert json.loads(out)["invariants"][number - 1]["faults"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: toys.tokenizer().save_pretrained(folder),
        lambda folder: (folder / "tokenizer.json").write_text("{"),
        edit("tokenizer_config.json", lambda config: config["vocabx"].update(format_version=99)),
        shutil.rmtree,
    ],
)
def test_a_folder_that_cannot_be_checked_gets_one_message(damage, vocabx, folder):
    damage(folder)
    code, out, err = vocabx("verify", folder)
    assert (code, out, err.count("\n")) == (2, "", 1)


def test_a_control_is_not_failed_for_the_bytes_that_its_base_lacks(vocabx, tmp_path):
    trainer = VocabXTokenizerTrainer(toys.tokenizer("smol"), method="none")
    trainer.train_from_iterator(toys.tickets(9)).save_pretrained(tmp_path)
    code, out, _ = vocabx("verify", tmp_path)
    assert (code, out[:8]) == (0, "n/a   1.")
