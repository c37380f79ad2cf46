"""A real vLLM server on the loopback interface, serving a LoRA run's merged export. Run with `make test-vllm`."""

import json
import os
import socket
import subprocess
import time
from urllib.request import Request, urlopen

import pytest
import toys
from peft import LoraConfig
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
TOOLS = [{"type": "function", "function": {"name": "set_alarm", "parameters": {"type": "object"}}}]
CALLS = [toys.chat(f"Wake me at {i}", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>") for i in range(30)]
# The tools are left out of the prompt, which a tiny model could not read past.
TEMPLATE = toys.TEMPLATE.replace("{% if tools %}", "{% if false %}")
SCHEMA = {
    "type": "object",
    "properties": {"avaliação": {"enum": list(GRADES.values())}, "seção": {"enum": ["Introdução", "Conclusão"]}},
    "required": ["avaliação", "seção"],
    "additionalProperties": False,
}
TIED, UNTIED = ("qwen2", True, "xgrammar"), ("llama", False, "guidance")
LOCAL_ONLY = {
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}  # fmt: skip


class Server:
    def __init__(self, url, folder, grammar):
        self.url, self.folder, self.grammar = url, folder, grammar
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def post(self, path, **body):
        data = json.dumps({"model": "ours", **body}).encode()
        with urlopen(Request(self.url + path, data, {"Content-Type": "application/json"}), timeout=120) as reply:
            return reply.read().decode()

    def chat(self, **settings):
        body = {"messages": QUESTION, "temperature": 0, "max_tokens": 80, "return_token_ids": True, **settings}
        return self.post("/v1/chat/completions", **body)


# qwen2 is a model type whose tokenizer transformers would rebuild.
@pytest.fixture(scope="module", params=[TIED, UNTIED], ids=str)
def server(request, tmp_path_factory):
    model_type, tied, grammar = request.param
    folder, tokenizer = tmp_path_factory.mktemp("served"), toys.tokenizer(template=TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    model = toys.model(tokenizer, model_type, tie_word_embeddings=tied, hidden_size=128, head_dim=64)
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    args = config(folder, max_steps=400, per_device_train_batch_size=8, learning_rate=5e-3, logging_steps=400)
    sft(model, tokenizer, toys.completions(ROWS + CALLS), args, peft_config=lora, callbacks=[VocabXCallback()]).train()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["VOCABX_VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    command += ["--served-model-name", "ours", "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    command += ["--enforce-eager", "--max-model-len", "512", "--distributed-executor-backend", "uni"]
    command += ["--structured-outputs-config", json.dumps({"backend": grammar})]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with subprocess.Popen(command, env=os.environ | LOCAL_ONLY) as process:
        try:
            for _ in range(400):
                assert process.poll() is None
                with socket.socket() as knock:
                    if knock.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(1)
            yield Server(f"http://127.0.0.1:{port}", folder, grammar)
        finally:
            process.terminate()


def test_its_ids_equal_ours(server):
    for text in (ANSWER, *toys.AWKWARD):
        assert json.loads(server.post("/tokenize", prompt=text))["tokens"] == server.tokenizer.encode(text)


def test_chat_writes_macros_and_stops(server):
    (selection,) = json.loads(server.chat())["choices"]
    assert (selection["message"]["content"], selection["finish_reason"]) == (ANSWER, "stop")
    assert selection["token_ids"][:-1] == server.tokenizer.encode(ANSWER)


def test_accented_macros_stream_whole(server):
    lines = [line[5:] for line in server.chat(stream=True).splitlines() if line.startswith("data: {")]
    parts = [json.loads(line)["choices"][0]["delta"].get("content") or "" for line in lines]
    assert "".join(parts) == ANSWER
    assert any('{"avaliação": "' in part for part in parts)


def test_a_stop_string_inside_a_macro_cuts_the_text_exactly(server):
    (selection,) = json.loads(server.chat(stop=["seção"]))["choices"]
    assert selection["message"]["content"] == ANSWER.partition("seção")[0]


# Under LoRA, the tiny tied model cannot learn to write the tags, whose rows are random and frozen.
@pytest.mark.parametrize("server", [UNTIED], indirect=True, ids=str)
def test_the_tool_parser_gives_the_same_call_streamed_and_not(server):
    asked = {"messages": CALLS[0]["messages"][:-1], "tools": TOOLS}
    (selection,) = json.loads(server.chat(**asked))["choices"]
    (call,) = (each["function"] for each in selection["message"]["tool_calls"])
    assert {"name": call["name"], "arguments": json.loads(call["arguments"])} == CALL
    assert len(selection["token_ids"]) < 10

    lines = [line[5:] for line in server.chat(stream=True, **asked).splitlines() if line.startswith("data: {")]
    parts = [
        each["function"] for line in lines for each in json.loads(line)["choices"][0]["delta"].get("tool_calls", ())
    ]
    name, arguments = ("".join(part.get(key) or "" for part in parts) for key in ("name", "arguments"))
    assert {"name": name, "arguments": json.loads(arguments)} == CALL


def test_json_schema_output_is_valid_and_under_xgrammar_keeps_every_macro(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "grade", "schema": SCHEMA}}
    (selection,) = json.loads(server.chat(response_format=response_format))["choices"]
    print(server.grammar, [server.tokenizer.decode([i]) for i in selection["token_ids"]])
    assert json.loads(selection["message"]["content"]).keys() == SCHEMA["properties"].keys()
    if server.grammar == "xgrammar":
        assert selection["token_ids"][:-1] == server.tokenizer.encode(ANSWER)


def test_bench_measures_through_the_server(server, vocabx, tmp_path):
    flags = ["--url", server.url, "--control", "ours", "--served-name", "ours", "--batch-size", 2, "--requests", 4]
    code, out, _ = vocabx(
        "bench", "--adapted", server.folder, "--data", toys.write_examples(tmp_path / "a.jsonl", ROWS), *flags, "--json"
    )
    (result,) = json.loads(out)
    assert (code, result["adapted"]["quality"]["valid_json"], result["adapted"]["outcomes"]["complete"]) == (0, 1, 12)
