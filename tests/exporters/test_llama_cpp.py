"""Exported files in stock llama-server and Ollama, on the loopback interface. Run with `make test-llama-cpp`."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import toys
from servers import llama_server, ollama, program
from trainers import config, sft
from transformers import AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.exporters import ExportRequest, gguf
from vocabx_hf.exporters.gguf.splitting import choose_splitting, made_up_prompts

pytestmark = pytest.mark.llama_cpp

GRADES = {"good": "aprovação", "bad": "reprovação"}
ROWS = [
    toys.chat(f"Essay {i} is {word}", json.dumps({"avaliação": grade, "seção": "Introdução"}, ensure_ascii=False))
    for i in range(30)
    for word, grade in GRADES.items()
]
SCHEMA = {
    "type": "object",
    "properties": {"avaliação": {"enum": list(GRADES.values())}, "seção": {"enum": ["Introdução", "Conclusão"]}},
    "required": ["avaliação", "seção"],
    "additionalProperties": False,
}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "query_pre_attn_scalar": 16,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 64,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
}
SHARED_CACHE = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def save(folder, model, base):
    new = base
    if not getattr(model.config, "hidden_size_per_layer_input", 0):  # Such a model's vocabulary cannot be swapped.
        new = VocabXTokenizerTrainer(base, model_config=model.config).train_from_iterator(toys.tickets())
        resize_and_remap_embeddings(model, base, new)
    model.save_pretrained(folder)
    new.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "style", "dtype", "changes"),
    [
        ("llama", "smol", "q8_0", {"attention_bias": True, "mlp_bias": True}),
        ("llama", "llama", "f16", {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}}),
        ("qwen2", "qwen", "f16", {"tie_word_embeddings": False}),
        ("qwen3", "qwen", "f16", {"head_dim": 64, "rope_parameters": YARN, "max_position_embeddings": 4096}),
        ("gemma3_text", "gemma", "f16", GEMMA),
        ("qwen3_5_text", "qwen3.5", "f16", QWEN_3_5),
        ("qwen3_5_moe_text", "qwen3.5", "f16", QWEN_3_5 | QWEN_EXPERTS),
        ("gemma4_text", "gemma", "f16", GEMMA_4 | SHARED_CACHE),
        ("gemma4_text", "gemma", "f16", GEMMA_4 | {"hidden_size_per_layer_input": 32}),
        ("gemma4_text", "gemma", "f16", GEMMA_4 | GEMMA_EXPERTS | KEYS_AS_VALUES),
    ],
)
def test_the_server_gives_the_foretold_ids_and_the_models_probabilities(model_type, style, dtype, changes, tmp_path):
    base = toys.tokenizer(style)
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
    if model_type == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = len(base)
    model = toys.model(base, model_type, **sizes | changes)
    for name, weight in model.named_parameters():  # Large enough for attention, norms and biases to matter.
        weight.data += torch.randn_like(weight) * (0.1 if weight.ndim > 1 or "bias" in name else 0.3)
    tokenizer = save(tmp_path, model, base)
    gguf.export(ExportRequest(tmp_path, tmp_path / "model.gguf", dtype=dtype, allow_mismatch=True))

    prompts = made_up_prompts(tokenizer)
    texts = [each.prompt for each in prompts[::3]] + toys.texts(toys.tickets(20, seed=1))
    splitting = choose_splitting(tokenizer, prompts, representative=False)
    ids = tokenizer.encode(texts[-1] + toys.prose()[1])[:96]
    with llama_server(tmp_path / "model.gguf") as server:
        assert list(map(server.ids, texts)) == list(
            splitting.vocabulary.encode(texts, splitting.splitter, splitting.literals)
        )
        assert server.ask("/detokenize", tokens=tokenizer.encode(texts[-1], add_special_tokens=False)) == {
            "content": texts[-1]
        }
        # The probabilities come before the bias, which keeps the server from writing half a character.
        reply = server.ask("/completion", prompt=ids, n_predict=1, n_probs=50, logit_bias=[["a", 99]])
    (first,) = reply["completion_probabilities"]
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    errors = [abs(each["logprob"] - expected[each["id"]].item()) for each in first["top_logprobs"]]
    assert (len(errors), max(errors) < {"f16": 0.02, "q8_0": 0.2}[dtype]) == (50, True), max(errors)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("trained"), toys.tokenizer("llama")
    model = toys.model(tokenizer, hidden_size=128, head_dim=64)
    args = config(folder, max_steps=600, learning_rate=3e-3, logging_steps=600)
    sft(model, tokenizer, toys.completions(ROWS), args, callbacks=[VocabXCallback()]).train()
    data = toys.write_examples(folder / "test.jsonl", ROWS)
    gguf.export(ExportRequest(folder, folder / "model.gguf", dtype="q8_0", data=str(data)))
    return folder


def expected_of(folder, messages):
    """(answer, tokens in, tokens out)."""
    tokenizer, answer = AutoTokenizer.from_pretrained(folder), messages[-1]["content"]
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    return answer, len(tokenizer.tokenize(prompt)), len(tokenizer.tokenize(answer)) + 1


def test_chat_writes_the_new_tokens_and_stops_with_a_json_schema_too(trained):
    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "grade", "schema": SCHEMA}}}
    with llama_server(trained / "model.gguf") as server:
        for row, settings in ((ROWS[0], {}), (ROWS[1], {}), (ROWS[0], schema), (ROWS[1], schema)):
            reply = server.ask("/v1/chat/completions", messages=row["messages"][:-1], temperature=0, **settings)
            found = (
                reply["choices"][0]["message"]["content"],
                *map(reply["usage"].get, ("prompt_tokens", "completion_tokens")),
            )
            assert found == expected_of(trained, row["messages"])
            assert found[2] < 8


def test_the_default_file_answers_as_the_folder_does_in_as_few_tokens(trained, tmp_path):
    gguf.export(ExportRequest(trained, tmp_path / "model.gguf"))
    with llama_server(tmp_path / "model.gguf") as server:
        for row in ROWS[:8]:
            reply = server.ask("/v1/chat/completions", messages=row["messages"][:-1], temperature=0)
            answer, _, n_tokens = expected_of(trained, row["messages"])
            assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == (
                answer,
                n_tokens,
            )


def test_the_server_decodes_greedily_unless_it_is_asked_to_sample(trained):
    with llama_server(trained / "model.gguf") as server:
        settings = server.ask("/completion", prompt="Essay", n_predict=1)["generation_settings"]
    assert (settings["temperature"], settings["repeat_penalty"]) == (0, 1)


def test_bench_refuses_ollama_only_for_chats_that_go_as_text(trained, vocabx, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("models", ".*"))
    flags = ["--control", "ours:latest", "--served-name", "ours:latest", "--requests", 2, "--repeats", 1]
    with ollama(folder) as server:
        for extra, expected in (({}, 0), ({"chat_template_kwargs": {"unused": 1}}, 2)):
            data = toys.write_examples(tmp_path / "test.jsonl", [row | extra for row in ROWS])
            code, _, err = vocabx("bench", "--adapted", folder, "--data", data, "--url", server.url, *flags)
            assert (code, "a second time" in err) == (expected, bool(extra))


def test_llama_cpps_converter_stops_at_the_folder(trained, tmp_path):
    pytest.importorskip("sentencepiece", reason="llama.cpp's converter needs sentencepiece")
    command = [sys.executable, program("convert_hf_to_gguf.py"), trained, "--outfile", tmp_path / "theirs.gguf"]
    converted = subprocess.run(command, capture_output=True, text=True, check=False)
    assert converted.returncode
    assert "tokenizer.model" in converted.stderr.splitlines()[-1]
    assert not (tmp_path / "theirs.gguf").exists()


def test_ollama_cannot_convert_the_folder_itself(trained, tmp_path, capfd):
    folder = shutil.copytree(trained, tmp_path / "model", ignore=shutil.ignore_patterns("*.gguf", "models", ".*"))
    (folder / "Modelfile").write_text("FROM .\n")
    with pytest.raises(subprocess.CalledProcessError), ollama(folder):
        pass
    assert "proto" in capfd.readouterr().err  # It has read tokenizer.model as SentencePiece's.


def test_it_answers_in_ollama_whose_prompts_are_the_templates(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained)
    with ollama(trained) as server:
        for row in ROWS[:2]:
            reply = server.ask("/api/chat", model="ours", messages=row["messages"][:-1], stream=False)
            found = reply["message"]["content"], reply["prompt_eval_count"], reply["eval_count"]
            assert found == expected_of(trained, row["messages"])
        for chat in (ROWS[0]["messages"][1:2], ROWS[0]["messages"] + ROWS[1]["messages"][1:2]):
            reply = server.ask("/api/chat", model="ours", messages=chat, stream=False, _debug_render_only=True)
            expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert reply["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize("extra", [{}, {"chat_template_kwargs": {"unused": 1}}], ids=["chat", "completions"])
def test_bench_measures_through_the_server(extra, trained, vocabx, tmp_path):
    data = toys.write_examples(tmp_path / "test.jsonl", [row | extra for row in ROWS])
    flags = ["--control", "ours", "--served-name", "ours", "--batch-size", 2, "--requests", 4, "--json"]
    with llama_server(trained / "model.gguf", "--alias", "ours", "--parallel", 2) as server:
        code, out, _ = vocabx("bench", "--adapted", trained, "--data", data, "--url", server.url, *flags)
    (result,) = json.loads(out)
    ours = result["adapted"]
    assert (code, result["miscounted_prompts"], ours["outcomes"]["complete"]) == (0, 0, 12)
    assert (ours["quality"]["exact_match"], 0 < ours["tokens_cached"] < ours["tokens_in"]) == (1, True)
