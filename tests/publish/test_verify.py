import json
import shutil

import pytest
import toys
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.tokenizer.loading import stored_report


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


def resave(folder):
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "losses"),
    [
        (resave, ["tokenizer.model", "transformers 4", "vocabx_report.json"]),
        (lambda folder: (folder / "tokenizer.model").write_text("The base's own"), ["tokenizer.model"]),
        (edit("config.json", lambda config: config.update(num_nextn_predict_layers=1)), ["multi-token"]),
    ],
    ids=["saved again", "the base's tokenizer.model", "no draft layers"],
)
def test_what_a_resave_lost_is_named_and_repair_mends_it(change, losses, vocabx, folder, adapted_folder, caplog):
    def warnings():
        code, out, _ = vocabx("verify", folder, "--json")
        assert code == 0
        return json.loads(out)["invariants"][-1]["warnings"]

    change(folder)
    for loss, warning in zip(losses, warnings(), strict=True):
        assert loss in warning and "vocabx repair" in warning and warning in caplog.text
    assert vocabx("repair", folder, "--from", adapted_folder)[0] == 0
    assert warnings() == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, "bitsandbytes, 4 bits"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, "8 bits"),
        ({"quant_method": "fp8"}, "(fp8)"),
    ],
)
def test_the_card_says_how_a_model_is_quantised(settings, words, folder):
    assert "is quantised" not in (folder / "README.md").read_text()
    edit("config.json", lambda config: config.update(quantization_config=settings))(folder)
    write_report(stored_report(str(folder)), folder)
    (line,) = (line for line in (folder / "README.md").read_text().splitlines() if "is quantised" in line)
    assert words in line


def test_a_control_is_not_failed_for_the_bytes_that_its_base_lacks(vocabx, tmp_path):
    trainer = VocabXTokenizerTrainer(toys.tokenizer("smol"), method="none")
    trainer.train_from_iterator(toys.tickets(9)).save_pretrained(tmp_path)
    code, out, _ = vocabx("verify", tmp_path)
    assert (code, out[:8]) == (0, "n/a   1.")
