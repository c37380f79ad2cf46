"""The recipe of docs/serving.md, in a real llm-compressor. Run with `make test-llm-compressor`."""

import json

import pytest
import toys
from datasets import Dataset
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXCallback

pytestmark = pytest.mark.llm_compressor

ROWS = [
    toys.chat(f"Essay {i} is {word}", json.dumps({"grade": grade, "section": "Introduction"}))
    for i in range(30)
    for word, grade in (("good", "pass"), ("bad", "fail"))
]
# The 4-bit scheme takes a row in groups of 128.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}


@pytest.fixture(scope="module", params=[("llama", False), ("qwen2", True)], ids=["llama, untied", "qwen2, tied"])
def trained(request, tmp_path_factory):
    model_type, tied = request.param
    folder, tokenizer = tmp_path_factory.mktemp("trained"), toys.tokenizer()
    model = toys.model(tokenizer, model_type, tie_word_embeddings=tied, **SIZES)
    args = config(folder, max_steps=300, learning_rate=2e-3)
    sft(model, tokenizer, toys.completions(ROWS), args, callbacks=[VocabXCallback()]).train()
    return folder


def quantise(source, output, scheme, ignore=("lm_head",)):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, tokenizer = (kind.from_pretrained(source) for kind in (AutoModelForCausalLM, AutoTokenizer))
    settings = {"targets": "Linear", "scheme": scheme, "ignore": list(ignore)}
    if scheme == "W4A16":
        data = Dataset.from_list([dict(tokenizer.apply_chat_template(row["messages"])) for row in ROWS])
        oneshot(model=model, processor=tokenizer, recipe=GPTQModifier(**settings), dataset=data)
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**settings))
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


def answers(folder):
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for row in ROWS[:4]:
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
        yield tokenizer.decode(ids, skip_special_tokens=True), len(ids)


@pytest.mark.parametrize(("scheme", "bits"), [("FP8_DYNAMIC", 8), ("W4A16", 4)])
def test_a_quantised_folder_is_repaired_and_answers_as_before(scheme, bits, trained, vocabx, tmp_path):
    quantise(trained, tmp_path, scheme)
    assert (tmp_path / "model.safetensors").stat().st_size < 0.9 * (trained / "model.safetensors").stat().st_size
    assert "tokenizer.model" in json.loads(vocabx("verify", tmp_path, "--json")[1])["invariants"][-1]["warnings"][0]

    assert vocabx("repair", tmp_path, "--from", trained)[0] == 0
    result = json.loads(vocabx("verify", tmp_path, "--json")[1])
    assert (result["ok"], result["invariants"][-1]["warnings"]) == (True, [])
    assert f"is quantised** (compressed-tensors, {bits} bits)" in (tmp_path / "README.md").read_text()

    found = list(answers(tmp_path))
    assert found == list(answers(trained))
    assert [text for text, _ in found] == [row["messages"][-1]["content"] for row in ROWS[:4]]


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W4A16"])
def test_a_quantised_head_passes_verify(scheme, trained, vocabx, tmp_path):
    quantise(trained, folder := tmp_path / "quantised", scheme, ignore=())
    assert vocabx("repair", folder, "--from", trained)[0] == 0
