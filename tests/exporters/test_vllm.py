"""A real vLLM server on the loopback interface. Run with `make test-vllm`."""

import json
import os
import subprocess
from statistics import mode

import pytest
import toys
from peft import LoraConfig
from servers import VLLM_ON_LOOPBACK, vllm
from trainers import config, sft
from transformers import AutoTokenizer

from vocabx_hf import VocabXCallback

pytestmark = pytest.mark.vllm

GRADES = {"good": "aprovação", "bad": "reprovação"}
ROWS = [
    toys.chat(f"Essay {i} is {word}", json.dumps({"avaliação": grade, "seção": "Introdução"}, ensure_ascii=False))
    for i in range(30)
    for word, grade in GRADES.items()
]
QUESTION, ANSWER = ROWS[0]["messages"][:-1], ROWS[0]["messages"][-1]["content"]
CALL = {"name": "set_alarm", "arguments": {"alarm_sound": "bell", "is_daily": True}}
PARAMETERS = {
    "type": "object",
    "properties": {"alarm_sound": {"enum": ["bell"]}, "is_daily": {"const": True}},
    "required": ["alarm_sound", "is_daily"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "set_alarm", "parameters": PARAMETERS}}]
CALLS = [toys.chat(f"Wake me at {i}", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>") for i in range(30)]
# Without strict calls, `tool_choice="required"` forces this form. A tiny model can finish only what it has seen.
LISTED = json.dumps([{"name": CALL["name"], "parameters": CALL["arguments"]}])
CALLS += [toys.chat(f"Wake me at {i}", LISTED) for i in range(10, 22)]
THOUGHT, REPLY = "The user asks for the value of the option.", "It is the default of the parser."
THOUGHTS = [toys.chat(f"Think of {i}", f"<think>{THOUGHT}</think>{REPLY}") for i in range(30)]
# The tools are left out of the prompt, which a tiny model could not read past.
TEMPLATE = toys.TEMPLATE.replace("{% if tools %}", "{% if false %}")
SCHEMA = {
    "type": "object",
    "properties": {"avaliação": {"enum": list(GRADES.values())}, "seção": {"enum": ["Introdução", "Conclusão"]}},
    "required": ["avaliação", "seção"],
    "additionalProperties": False,
}
TIED, UNTIED = ("qwen2", True, "xgrammar"), ("llama", False, "guidance")
CHAT = {"model": "ours", "messages": QUESTION, "temperature": 0, "max_tokens": 200}


def chat(server, **settings):
    return server.ask("/v1/chat/completions", **CHAT | settings, return_token_ids=True)["choices"][0]


def streamed(server, field, **settings):
    return [choice["delta"].get(field) or "" for choice in server.streamed(**CHAT | settings)]


def tiny_model(tokenizer, model_type, tied):
    return toys.model(tokenizer, model_type, tie_word_embeddings=tied, hidden_size=128, head_dim=64)


def train(model, tokenizer, rows, folder, **keywords):
    args = config(folder, max_steps=400, per_device_train_batch_size=8, learning_rate=5e-3, logging_steps=400)
    trainer = sft(model, tokenizer, toys.completions(rows), args, callbacks=[VocabXCallback()], **keywords)
    trainer.train()
    return trainer.model


# qwen2 is a model type whose tokenizer transformers would rebuild.
@pytest.fixture(scope="module", params=[TIED, UNTIED], ids=str)
def server(request, tmp_path_factory):
    model_type, tied, grammar = request.param
    folder, tokenizer = tmp_path_factory.mktemp("served"), toys.tokenizer(template=TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    train(tiny_model(tokenizer, model_type, tied), tokenizer, ROWS + CALLS, folder)
    parser = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with vllm(folder, *parser, grammar=grammar) as server:
        server.folder, server.grammar, server.tokenizer = folder, grammar, AutoTokenizer.from_pretrained(folder)
        yield server


def test_its_ids_equal_ours(server):
    for text in (ANSWER, *toys.AWKWARD):
        assert server.ask("/tokenize", model="ours", prompt=text)["tokens"] == server.tokenizer.encode(text)


def test_chat_writes_macros_and_stops(server):
    choice = chat(server)
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    assert choice["token_ids"][:-1] == server.tokenizer.encode(ANSWER)


def test_accented_macros_stream_whole(server):
    parts = streamed(server, "content")
    assert "".join(parts) == ANSWER
    assert any('{"avaliação": "' in part for part in parts)


def test_a_stop_string_inside_a_macro_cuts_the_text_exactly(server):
    assert chat(server, stop=["seção"])["message"]["content"] == ANSWER.partition("seção")[0]


@pytest.mark.parametrize("prefill", ["{", '{"', '{"avaliação'])
def test_a_prefill_is_finished(server, prefill):
    messages = [*QUESTION, {"role": "assistant", "content": prefill}]
    choice = chat(server, messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert prefill + choice["message"]["content"] == ANSWER


@pytest.mark.parametrize("tool_choice", ["auto", "required", {"type": "function", "function": {"name": "set_alarm"}}])
def test_the_tool_parser_gives_the_same_call_streamed_and_not(server, tool_choice):
    asked = {"messages": CALLS[0]["messages"][:-1], "tools": TOOLS, "tool_choice": tool_choice}
    choice = chat(server, **asked)
    (call,) = (each["function"] for each in choice["message"]["tool_calls"])
    assert {"name": call["name"], "arguments": json.loads(call["arguments"])} == CALL
    assert len(choice["token_ids"]) < 10 or tool_choice != "auto"

    parts = [each["function"] for calls in streamed(server, "tool_calls", **asked) for each in calls]
    name, arguments = ("".join(part.get(key) or "" for part in parts) for key in ("name", "arguments"))
    assert {"name": name, "arguments": json.loads(arguments)} == CALL


def test_json_schema_output_is_right_and_under_xgrammar_keeps_every_macro(server):
    choice = chat(server, response_format={"type": "json_schema", "json_schema": {"name": "grade", "schema": SCHEMA}})
    assert json.loads(choice["message"]["content"]) == json.loads(ANSWER)
    if server.grammar == "xgrammar":
        assert choice["token_ids"][:-1] == server.tokenizer.encode(ANSWER)


def test_bench_measures_through_the_server(server, vocabx, tmp_path):
    flags = ["--url", server.url, "--control", "ours", "--served-name", "ours", "--batch-size", 2, "--requests", 4]
    code, out, _ = vocabx(
        "bench", "--adapted", server.folder, "--data", toys.write_examples(tmp_path / "a.jsonl", ROWS), *flags, "--json"
    )
    (result,) = json.loads(out)
    assert (code, result["adapted"]["quality"]["valid_json"], result["adapted"]["outcomes"]["complete"]) == (0, 1, 12)


def test_the_reasoning_parser_parts_the_thought_from_the_reply_streamed_and_not(tmp_path):
    tokenizer = toys.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    train(tiny_model(tokenizer, "qwen3", False), tokenizer, THOUGHTS, tmp_path)
    asked = {"messages": THOUGHTS[0]["messages"][:-1]}
    with vllm(tmp_path, "--reasoning-parser", "qwen3") as server:
        choice = chat(server, **asked)
        assert (choice["message"]["reasoning"], choice["message"]["content"]) == (THOUGHT, REPLY)
        assert len(choice["token_ids"]) < 10
        assert ["".join(streamed(server, field, **asked)) for field in ("reasoning", "content")] == [THOUGHT, REPLY]


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("qwen3", True)])
def test_two_adapters_on_one_swapped_base_each_give_their_own_answer(model_type, tied, vocabx, tmp_path):
    base, swapped, tokenizer = tmp_path / "base", tmp_path / "swapped", toys.tokenizer()
    tiny_model(tokenizer, model_type, tied).save_pretrained(base)
    tokenizer.save_pretrained(base)
    answers = {"grades": ANSWER, "replies": REPLY}
    rows = {name: [toys.chat(f"Essay {i} is good", answer) for i in range(30)] for name, answer in answers.items()}
    data = toys.write_examples(tmp_path / "data.jsonl", rows["grades"] + rows["replies"])
    assert vocabx("adapt", "--model", base, "--data", data, "--epochs", 0, "-o", swapped)[0] == 0
    for name in answers:
        lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        train(str(swapped), None, rows[name], tmp_path / "run", peft_config=lora).save_pretrained(tmp_path / "adapter")
        assert vocabx("export", tmp_path / "adapter", "--format", "lora", "-o", tmp_path / name)[0] == 0

    modules = [f"{name}={tmp_path / name}" for name in answers]
    flags = ["--enable-lora", "--max-loras", 2, "--max-lora-rank", 64, "--dtype", "bfloat16", "--lora-modules"]
    with vllm(swapped, *flags, *modules) as server:
        assert {name: chat(server, model=name)["message"]["content"] for name in answers} == answers


ANSWERING = """
import json, pathlib, sys
from transformers import AutoTokenizer
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.training.stages.answerer import Answerer, Prompt
from vocabx_hf.training.stages.engines import Engines

folder, chat = sys.argv[1], parse_example(json.loads(sys.argv[2]))
prompts = [Prompt(chat), Prompt(chat, "The parser reads")]
engines = Engines(folder, AutoTokenizer.from_pretrained(folder), backend="vllm")
answerer = Answerer(engines, "teacher", pathlib.Path(folder, "answers"))
pathlib.Path(folder, "written.json").write_text(json.dumps(answerer.answer(prompts, 3) + answerer.answer(prompts, 60)))
"""


def test_a_teacher_answers_on_vllm_after_a_prefill_and_tells_a_cut_answer(tmp_path):
    tokenizer, answer = toys.tokenizer(), "The parser reads each option in turn, and adds it to a list."
    rows = [toys.chat(f"Question {i}", answer) for i in range(30)]
    args = config(tmp_path, max_steps=100, learning_rate=5e-3)
    control = VocabXCallback(method="none")
    sft(tiny_model(tokenizer, "llama", False), tokenizer, toys.completions(rows), args, callbacks=[control]).train()
    command = [os.environ["VOCABX_VLLM_PYTHON"], "-c", ANSWERING, tmp_path, json.dumps(rows[0])]
    subprocess.run(command, env=os.environ | VLLM_ON_LOOPBACK, check=True)
    *cut, whole, prefilled = json.loads((tmp_path / "written.json").read_text())
    assert whole == prefilled == [answer, True]
    assert [(answer.startswith(text), stopped) for text, stopped in cut] == [(True, False)] * 2


# As most training scripts are written, it has no guard against being imported.
TWO_STAGES = """
import json, sys
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from vocabx_hf import VocabXCallback
from vocabx_hf.training.stages import engines

base, output, rows = sys.argv[1:]
engines._MIN_PROMPTS_FOR_VLLM = 1
engines._on_transformers = None  # So that it cannot stand in.
args = SFTConfig(
    output, max_steps=100, learning_rate=5e-3, use_cpu=True, bf16=False, save_strategy="no", report_to="none"
)
SFTTrainer(base, args, train_dataset=Dataset.from_list(json.loads(rows)), callbacks=[VocabXCallback()]).train()
"""


def test_a_scripts_control_answers_on_vllm_between_the_two_stages(tmp_path):
    tokenizer = toys.tokenizer()
    answer = "The parser reads each option in turn and then adds all of their values to a new list for you."
    rarer = "Every option is read by the parser before any of the values can be put into your new list."
    rows = toys.completions([toys.chat(f"Question {i}", answer if i % 4 else rarer) for i in range(100)])
    for part in (tokenizer, tiny_model(tokenizer, "llama", False)):
        part.save_pretrained(tmp_path / "base")
    (script := tmp_path / "train.py").write_text(TWO_STAGES)
    command = [os.environ["VOCABX_VLLM_PYTHON"], script, tmp_path / "base", tmp_path / "out", json.dumps(rows)]
    subprocess.run(command, env=os.environ | VLLM_ON_LOOPBACK, check=True)
    stored = (tmp_path / "out-vocabx" / "own_answers.jsonl").read_text().splitlines()
    ending = mode(json.loads(line)["answer"] for line in stored)  # What follows its prefill.
    assert len(ending) > len(rarer) / 2
    assert answer.endswith(ending) or rarer.endswith(ending)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out").tokenize(answer)) < len(tokenizer.tokenize(answer)) / 2
