"""`vocabx export --format gguf`, read back with the gguf package. test_llama_cpp.py serves such files."""

import json
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from vocabx_hf import VocabXConfig
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.exporters.gguf.modelfile import go_template
from vocabx_hf.exporters.gguf.splitting import choose_splitting, made_up_prompts
from vocabx_hf.tokenizer.loading import stored_report


@pytest.fixture
def export(vocabx, adapted_folder, tmp_path):
    """The folder's model is untrained, so by default the export is given a prompt that llama.cpp splits alike."""
    plain = toys.write_examples(tmp_path / "plain.jsonl", [{"messages": [{"role": "user", "content": "What time?"}]}])

    def run(*flags, folder=adapted_folder, data=("--data", plain)):
        return vocabx("export", folder, "--format", "gguf", "-o", tmp_path / "out" / "model.gguf", *data, *flags)

    return run


@pytest.mark.parametrize(("dtype", "error"), [("f16", 1e-4), ("q8_0", 1e-3)])
def test_the_file_holds_the_tokens_the_template_and_the_weights(dtype, error, export, adapted_folder, tmp_path):
    assert export("--dtype", dtype)[0] == 0
    file, tokenizer = gguf.GGUFReader(tmp_path / "out" / "model.gguf"), AutoTokenizer.from_pretrained(adapted_folder)
    tokens, types = (file.fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
    literals = [i for i, kind in enumerate(types) if kind == gguf.TokenType.USER_DEFINED]
    assert any(" " in tokens[i].strip() for i in literals)
    assert tokens == [
        tokenizer.decode([i]) if i in literals else tokenizer.convert_ids_to_tokens(i) for i in range(len(tokenizer))
    ]
    assert file.fields["tokenizer.chat_template"].contents() == toys.TEMPLATE
    assert file.fields["tokenizer.ggml.eos_token_id"].contents() == tokenizer.eos_token_id
    (stored,) = (tensor for tensor in file.tensors if tensor.name == "token_embd.weight")
    embeddings = load_file(adapted_folder / "model.safetensors")["model.embed_tokens.weight"]
    assert stored.tensor_type.name == dtype.upper()
    np.testing.assert_allclose(gguf.dequantize(stored.data, stored.tensor_type), embeddings, atol=error)
    assert "FROM ./model.gguf\n" in (tmp_path / "out" / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": True, "top_p": 0.75}, {"temperature": 1, "top_k": 50, "top_p": 0.75, "min_p": 0}),
        (
            {"do_sample": True, "temperature": 0.5, "top_k": 0, "min_p": 0.25},
            {"temperature": 0.5, "top_k": 0, "top_p": 1, "min_p": 0.25},
        ),
    ],
)
def test_the_file_and_the_modelfile_decode_as_the_folder_does(settings, expected, export, base_folder, tmp_path):
    config = shutil.copytree(base_folder, tmp_path / "changed") / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    assert export(folder=config.parent)[0] == 0
    expected = expected | {"repeat_penalty": 1}
    lines = [line.split() for line in (tmp_path / "out" / "Modelfile").read_text().splitlines()]
    assert {words[1]: float(words[2]) for words in lines if words[0] == "PARAMETER"} == expected
    fields = gguf.GGUFReader(tmp_path / "out" / "model.gguf").fields
    names = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
    assert {name: fields[f"general.sampling.{names.get(name, name)}"].contents() for name in expected} == expected


def test_prompts_that_would_differ_are_counted_and_stop_the_export(export, tmp_path, caplog):
    answer = toys.tickets(1)[0]["messages"][-1]["content"]
    rows = [toys.chat(question, "Yes", system="") for question in ("What time is it?", f"Is {answer} right?")]
    rows.append(toys.chat(answer.replace('": ', '" = '), "Yes", system=""))
    data = toys.write_examples(tmp_path / "test.jsonl", rows)
    code, _, err = export("--data", data)
    assert (code, "of 3 prompts" in err, "--allow-mismatch" in err) == (2, True, True)
    assert not (tmp_path / "out").exists()
    assert export("--data", data, "--allow-mismatch")[0] == 0
    assert "of 3 prompts" in caplog.text
    code, _, err = export("--data", toys.write_examples(data, rows[:1]), "--overwrite")
    assert (code, "0 of 1 prompts" in err) == (0, True)


def test_without_data_only_a_model_that_was_trained_on_llama_cpps_split_is_written(
    export, vocabx, base_folder, data_file, tmp_path
):
    assert (export(data=())[0], (tmp_path / "out").exists()) == (2, False)
    words = ("adapt", "--model", base_folder, "--data", data_file, "--own-answers", "false", "--batch-size", 4)
    assert vocabx(*words, "-o", tmp_path / "m")[0] == 0
    assert export(folder=tmp_path / "m", data=())[0] == 0
    types = gguf.GGUFReader(tmp_path / "out" / "model.gguf").fields["tokenizer.ggml.token_type"].contents()
    assert gguf.TokenType.USER_DEFINED not in types
    code, _, err = export("--overwrite", folder=tmp_path / "m", data=("--data", data_file))
    assert (code, "0 of 120 prompts" in err) == (0, True)


def test_nothing_of_the_users_is_overwritten_unasked(export, tmp_path):
    file, modelfile = tmp_path / "out" / "model.gguf", tmp_path / "out" / "Modelfile"
    export()
    assert "--overwrite" in export()[2]
    file.unlink()
    assert export()[0] == 0
    file.unlink()
    modelfile.write_text(edited := modelfile.read_text() + "SYSTEM Be brief.\n")
    assert (export()[0], modelfile.read_text(), file.exists()) == (2, edited, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt_neox"}, "'gpt_neox' cannot be written"),
        ({"hidden_act": "relu"}, "activation"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='dynamic'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised already (gptq, 4 bits)"),
        ({"eos_token_id": 5}, "invariant 6"),
    ],
)
def test_a_model_that_llama_cpp_would_get_wrong_is_refused_by_name(change, message, export, adapted_folder, tmp_path):
    config = shutil.copytree(adapted_folder, tmp_path / "changed") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    code, _, err = export(folder=config.parent)
    assert (code, message in err, list(tmp_path.glob("out/*"))) == (2, True, [])


def test_a_gemma_of_sliding_layers_alone_is_refused_since_llama_cpp_crashes_on_it(export, tmp_path):
    tokenizer = toys.tokenizer("gemma")
    toys.model(tokenizer, "gemma3_text").save_pretrained(tmp_path / "gemma")
    tokenizer.save_pretrained(tmp_path / "gemma")
    code, _, err = export(folder=tmp_path / "gemma", data=())
    assert (code, "full_attention" in err) == (2, True)


def test_weights_beyond_16_bits_leave_the_earlier_file_as_it_was(export, base_folder, tmp_path):
    export()
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    file = shutil.copytree(base_folder, tmp_path / "changed") / "model.safetensors"
    save_file(load_file(file) | {"model.layers.0.mlp.up_proj.weight": torch.full((48, 32), 1e6)}, file)
    assert "ffn_up" in export("--overwrite", folder=file.parent)[2]
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_folder_without_whole_weights_and_an_unknown_dtype_are_refused(export, tmp_path):
    assert "--format merged" in export(folder=tmp_path)[2]
    assert "f16, q8_0" in export("--dtype", "q4_0")[2]


def test_the_modelfiles_template_keeps_a_default_system_prompt_and_is_left_out_if_turns_differ():
    default = "{% if messages[0].role != 'system' %}<s>Say \"hi\".{% endif %}"
    template = go_template(Renderer(toys.tokenizer(template=default + toys.TEMPLATE)), "<s>")
    assert r'{{ else }}{{ "Say \x22hi\x22.<|im_start|>user\n" }}' in template
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    assert go_template(Renderer(toys.tokenizer(template=numbered)), "") is None


def test_the_runtime_option_only_warns(caplog):
    assert VocabXConfig(runtime="llama.cpp") == VocabXConfig()
    assert caplog.text.count("does nothing now") == 1


def test_a_stored_tokenizer_with_literals_gives_every_text_llama_cpps_ids():
    folder = Path(__file__).parents[1] / "data" / "literals" / "built"
    new, report = AutoTokenizer.from_pretrained(folder), stored_report(str(folder))

    # Cut anywhere and run together, the tokens overlap in ways that the data never showed.
    generator, texts = (
        random.Random(0),
        [*toys.AWKWARD, "e\u0301", *(token.text for token in report.new_tokens)],
    )
    pieces = [
        *texts,
        *(text[: generator.randrange(len(text))] for text in texts),
        *(text[len(text) // 2 :] for text in texts),
    ]
    prompts = [Question("".join(generator.choices(pieces, k=6)).replace("\0", ""), False) for _ in range(500)]
    prompts += made_up_prompts(new)
    found, texts = choose_splitting(new, prompts, representative=False), [each.prompt for each in prompts]
    theirs = found.vocabulary.encode(texts, found.splitter, found.literals)
    assert list(theirs) == new(texts, add_special_tokens=False)["input_ids"]
