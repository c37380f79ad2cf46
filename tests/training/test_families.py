"""Real tokenizers on tiny random models, from the callback to the saved folder."""

import functools
import json
import os
import subprocess
import sys

import pytest
import real
import torch
import toys
import transformers
from hypothesis import given, strategies
from safetensors.torch import load_file
from trainers import STOCK_BATCHES, config, sft
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from vocabx_hf import VocabXCallback, VocabXError, VocabXTokenizerTrainer
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.measure.generation import LengthLimit, generate_answers
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer import pre_tokenizers

SMALL = [*toys.AWKWARD, toys.NEW_WORD, f" {toys.NEW_WORD}", f"  {toys.NEW_WORD}"]
TEXTS = SMALL + [f"We saw {text} there." for text in SMALL]
# The same in every row, so that a tiny model can learn it by heart.
ANSWER = '{"queue": "BillingDispute", "note": "We shall look into it."}'
UNTIED = {"tie_word_embeddings": False}

# name: (tokenizer, model type, the model's settings, the template's keywords, whether the rows hold SMALL)
CASES = {
    "qwen3, thinking, padded matrix": ("qwen3", "qwen3", {"vocab_size": 151_936}, {"enable_thinking": True}, True),
    "qwen3, not thinking": ("qwen3", "qwen3", UNTIED, {"enable_thinking": False}, False),
    "qwen2": ("qwen3", "qwen2", {}, {}, True),
    "qwen3_5": ("qwen3", "qwen3_5", {"layer_types": ["full_attention"]}, {}, False),
    "llama, several EOS ids, no pad": ("llama3", "llama", {"eos_token_id": [128001, 128008, 128009]}, {}, True),
    "llama, untied": ("llama3", "llama", UNTIED, {}, False),
    "gemma3, more tokens than rows": ("gemma3", "gemma3_text", {"vocab_size": 262_144}, {}, True),
    "gemma3, multimodal": ("gemma3", "gemma3", {"vocab_size": 262_208}, {}, False),
    "smollm2, added special tokens": ("smollm2", "llama", {}, {}, True),
    "smollm2, head with a bias": ("smollm2", "phi", UNTIED, {}, False),
    "deepseek": ("deepseek3", "llama", UNTIED, {}, True),
    "gpt2": ("gpt2", "gpt2", {}, {}, True),
    "gpt2, untied": ("gpt2", "gpt2", UNTIED, {}, False),
}


def make_model(tokenizer, model_type, changes):
    text = toys.settings(tokenizer, **changes)
    torch.manual_seed(0)
    if model_type == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 28, "patch_size": 14}
        both = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, eos_token_id=[1, 106])
        return AutoModelForCausalLM.from_config(both).eval()
    if model_type == "qwen3_5":
        pytest.importorskip("transformers", minversion="5.2")
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}
        both = AutoConfig.for_model("qwen3_5", text_config={**text, "head_dim": 256}, vision_config=vision, **ids)
        return transformers.AutoModelForImageTextToText.from_config(both).eval()
    model = toys.model(tokenizer, model_type, **changes)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias, std=0.1)
    return model


def make_rows(tokenizer, keywords, with_small):
    asked = [f"Case {i}: {' '.join(SMALL) if with_small else 'it is broken'}" for i in range(40)]
    if not tokenizer.chat_template:
        return [{"prompt": f"{question}\nAnswer:", "completion": f" {ANSWER}"} for question in asked]
    thought = "<think>\nIt is about a bill.\n</think>\n\n" if keywords.get("enable_thinking") else ""
    rows = toys.completions([toys.chat(question, thought + ANSWER) for question in asked])
    return [{**row, "chat_template_kwargs": keywords} for row in rows] if keywords else rows


def ids_in_oldest_transformers(folder, texts):
    code = (
        "import json, sys, transformers; assert transformers.__version__.startswith('4.57');"
        "print(json.dumps(transformers.AutoTokenizer.from_pretrained(sys.argv[1])(json.load(sys.stdin)).data))"
    )
    environment = os.environ | {"PYTHONPATH": os.environ["VOCABX_OLDEST"], "USE_TORCH": "0"}
    command = [sys.executable, "-c", code, folder]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts), env=environment, text=True))


@pytest.mark.parametrize("case", CASES)
def test_a_family_goes_from_the_callback_to_a_folder_that_stock_loaders_read(case, tmp_path):
    """So tiny a model can learn one split of its answer in these few steps, and not all."""
    name, model_type, changes, keywords, with_small = CASES[case]
    tokenizer = real.tokenizer(name)
    if "added special" in case:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|ticket|>"]})
    model, old_ids = make_model(tokenizer, model_type, changes), tokenizer.get_vocab()
    old_added = {token: i for token, i in tokenizer.get_added_vocab().items() if token in tokenizer.all_special_tokens}
    sentence = tokenizer.tokenize(" it is in the")
    with torch.no_grad():
        old_logits = model(torch.tensor([[old_ids[token] for token in sentence]])).logits
    stops = tokenizer.convert_ids_to_tokens(torch.tensor(model.generation_config.eos_token_id).flatten().tolist())

    rows = make_rows(tokenizer, keywords, with_small)
    args = config(tmp_path, max_steps=60, learning_rate=1e-2, logging_steps=60)
    trainer = sft(model, tokenizer, rows, args, callbacks=[VocabXCallback(vocab_size=2048, **STOCK_BATCHES)])
    new_ids = tokenizer.get_vocab()
    kept = [token for token in new_ids if old_ids.get(token, 1e9) < old_logits.shape[-1]]
    with torch.no_grad():
        logits = model.eval()(torch.tensor([[new_ids[token] for token in sentence]])).logits
    torch.testing.assert_close(logits[..., [new_ids[t] for t in kept]], old_logits[..., [old_ids[t] for t in kept]])
    trainer.train()

    assert_valid(tmp_path)
    loaded, loaded_model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert old_added.keys() <= set(loaded.all_special_tokens)
    new_stops = torch.tensor(loaded_model.generation_config.eos_token_id).flatten().tolist()
    assert set(stops) <= set(loaded.convert_ids_to_tokens(new_stops)) <= {*stops, loaded.eos_token}
    (answer,) = generate_answers(loaded_model, loaded, toys.parsed(rows[:1]), LengthLimit(loaded, 64))
    assert (answer.text, answer.stopped) == (answer.reference, True)
    assert len(answer.ids) <= 10
    for text in TEXTS:
        assert loaded.decode(loaded.encode(text, add_special_tokens=False)) == text
    texts = [*TEXTS, Renderer(loaded).render(*toys.parsed([rows[0]])).text]
    assert tokenizer(texts).data == loaded(texts).data


@pytest.mark.skipif("VOCABX_OLDEST" not in os.environ, reason="`make .venv/oldest`, and set VOCABX_OLDEST to it")
@pytest.mark.parametrize(("name", "model_type"), sorted({case[:2] for case in CASES.values()}))
def test_the_oldest_transformers_gives_the_same_ids(name, model_type, tmp_path):
    rows = [toys.chat(f"{i} {text}", f"{ANSWER} {text}", system="") for i, text in enumerate(TEXTS * 2)]
    base = real.tokenizer(name)
    base.chat_template = base.chat_template or toys.TEMPLATE
    new = VocabXTokenizerTrainer(base, model_config={"model_type": model_type}).train_from_iterator(rows)
    new.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    texts = [*TEXTS, new.apply_chat_template(rows[0]["messages"], tokenize=False)]
    assert ids_in_oldest_transformers(tmp_path, texts) == new(texts).data


@given(strategies.text("aZé\u0301 \t\r\n12²中あ・゛\u3099\u3040.$\x00\u200b🙂", max_size=12))
def test_deepseeks_three_splitters_fold_into_one(text):
    steps = [
        {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": each}}
        for each in pre_tokenizers._DEEPSEEK
    ]
    assert pre_tokenizers._split([folded(json.dumps(steps))], text) == pre_tokenizers._split(
        pre_tokenizers._DEEPSEEK, text
    )


@functools.cache
def folded(steps):
    return pre_tokenizers.fold(json.loads(steps))


def todays_model(model_type, tokenizer):
    text, vision = toys.settings(tokenizer), {"hidden_size": 16, "intermediate_size": 16}
    if model_type == "gemma4_text":
        layers = {"layer_types": ["full_attention"], "global_head_dim": 16}
        return toys.model(
            tokenizer, model_type, hidden_size_per_layer_input=0, vocab_size_per_layer_input=len(tokenizer), **layers
        )
    if model_type == "gpt_oss":
        return toys.model(tokenizer, model_type, num_local_experts=2, num_experts_per_tok=1)
    if model_type == "mistral3":
        vision |= {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
        text, ids = {**text, "model_type": "mistral"}, {"image_token_index": tokenizer.bos_token_id}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        text, ids = {**text, "head_dim": 256, "layer_types": ["full_attention"]}, {}
    both = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    return transformers.AutoModelForImageTextToText.from_config(both)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_5", "gemma4_text"])
def test_adapt_keeps_all_of_a_model_of_todays_families(model_type, vocabx, tmp_path):
    tokenizer = toys.tokenizer()
    (model := todays_model(model_type, tokenizer)).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    data = toys.write_examples(tmp_path / "data.jsonl", toys.tickets(24))
    assert vocabx("adapt", "--model", base, "--data", data, "--lora-rank", 2, "-o", tmp_path / "out")[0] == 0
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert AutoConfig.from_pretrained(tmp_path / "out").architectures == [type(model).__name__]


def test_gpt_oss_is_refused_before_training(tmp_path):
    tokenizer = toys.tokenizer()
    model = todays_model("gpt_oss", tokenizer)
    with pytest.raises(VocabXError, match="vLLM's chat endpoint"):
        sft(model, tokenizer, toys.tickets(24), config(tmp_path), callbacks=[VocabXCallback()])
