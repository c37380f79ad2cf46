"""`vocabx bench`, against a made-up OpenAI-compatible server on the loopback interface, and on transformers."""

import json
import os
import shutil
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import pytest
import toys
from PIL import Image
from trainers import config, sft
from transformers import LlamaConfig

from vocabx_hf import Prices, VocabXCallback
from vocabx_hf.corpus.examples.images import LazyImage, take_images
from vocabx_hf.errors import VocabXError
from vocabx_hf.measure.backends import Batch, Completion, Engine, Request, Workload, server
from vocabx_hf.measure.backends.with_vllm import cache_bytes, context_length
from vocabx_hf.measure.bench import Bench, Case
from vocabx_hf.publish.tables import serving_table
from vocabx_hf.report import Report, json_schema
from vocabx_hf.report.forecast import ServingPrice

ROWS = toys.tickets(12, seed=1)
ANSWERS = {row["messages"][1]["content"]: row["messages"][2]["content"] for row in ROWS}
KEY = "made-up-api-key"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, kind, text):
        self.server.received.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.send(200, "application/json", json.dumps({"data": [{"id": "control"}, {"id": "ours"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat, fault = "messages" in body, None
        self.server.bodies.append(body)
        if self.server.strict and "repetition_penalty" in body:
            return self.send(400, "application/json", json.dumps({"error": "Unknown field"}))
        if chat:
            self.server.asked.append((body["model"], body["messages"][-1]["content"], self.headers["Authorization"]))
            fault = self.server.fault(len(self.server.asked))
        if isinstance(fault, int):
            return self.send(fault, "application/json", json.dumps({"error": f"Bad key {KEY}"}))
        if fault in ("down", "slow"):
            return time.sleep(1 if fault == "slow" else 0)
        text = ANSWERS[body["messages"][-1]["content"]] if chat else "x"
        model = f"{KEY} other" if fault == "other model" else body["model"]
        events = [{"model": model, "choices": [{"delta": {"content": part}}]} for part in (text[:9], text[9:])]
        events[:0] = [{"choices": [{"delta": delta}]} for delta in self.server.first_deltas]
        events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if fault != "no usage":
            events.append({"usage": {"prompt_tokens": 30, "completion_tokens": 20 if model == "ours" else 50}})
        events = [event | {"system_fingerprint": self.server.fingerprint} for event in events]
        return self.send(
            200, "text/event-stream", "".join(f"data: {json.dumps(e)}\n\n" for e in events) + "data: [DONE]\n\n"
        )


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(server, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("VOCABX_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as fake:
        fake.asked, fake.fault = [], lambda n_asked: None
        fake.received, fake.fingerprint = [], None
        fake.bodies, fake.strict, fake.first_deltas = [], False, []
        threading.Thread(target=fake.serve_forever, args=(0.01,), daemon=True).start()
        yield fake
        fake.shutdown()


@pytest.fixture
def folder(adapted_folder, tmp_path):
    return shutil.copytree(adapted_folder, tmp_path / "adapted")


@pytest.fixture
def bench(vocabx, folder, tmp_path):
    def run(*flags, rows=ROWS):
        data = toys.write_examples(tmp_path / "test.jsonl", rows)
        return vocabx("bench", "--adapted", folder, "--data", data, "--requests", 4, "--repeats", 2, *flags)

    return run


def on(served):
    return "--url", f"http://127.0.0.1:{served.server_port}", "--control", "control", "--served-name", "ours"


def stored(folder):
    report = json.loads((folder / "vocabx_report.json").read_text())
    jsonschema.validate(report, json_schema())
    return report["serving"]


def test_both_models_get_the_same_requests_in_turns_and_the_results_reach_the_report(bench, served, folder):
    code, out, _ = bench(*on(served), "--price-per-hour", 3.6, "--requests-per-day", 5000, "--json")
    (result,) = json.loads(out)
    assert (code, [result]) == (0, stored(folder))
    assert [model for model, _, _ in served.asked[:4]] == ["control", "ours", "ours", "control"]
    control, ours = ([text for model, text, _ in served.asked if model == name] for name in ("control", "ours"))
    assert control == ours == list(ANSWERS)[:8]
    assert {key for _, _, key in served.asked} == {f"Bearer {KEY}"}
    assert (result["control"]["tokens_out"], result["adapted"]["tokens_out"]) == (400, 160)
    assert result["adapted"]["quality"]["exact_match"] == 1
    assert result["adapted"]["cost_per_1000_requests"] == result["adapted"]["seconds_per_request"]
    assert "Serving: server, batch size 1" in (folder / "README.md").read_text()
    assert "At 5,000 requests a day" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("down", "cannot be reached"),
        ("slow", "--timeout"),
        (429, "limiting the rate"),
        (503, "stays unavailable"),
        (401, "VOCABX_API_KEY"),
        (500, "answered 500"),
        ("other model", "answered with the model"),
        ("no usage", "no usage counts"),
    ],
)
def test_a_failing_server_gives_a_clear_message_keeps_what_finished_and_leaks_no_key(
    fault, message, bench, served, folder
):
    served.fault = lambda n_asked: fault if n_asked > 6 else None
    code, out, err = bench(*on(served), "--timeout", 0.5)
    (result,) = stored(folder)
    assert (code, result["finished"], result["adapted"]["outcomes"]["complete"]) == (2, False, 3)
    assert message in err
    assert KEY not in out + err + "".join(path.read_text(errors="ignore") for path in folder.iterdir())


def test_a_passing_rate_limit_is_waited_out_and_a_lone_failure_is_counted(bench, served, folder):
    served.fault = {1: 429, 3: 500}.get
    assert bench(*on(served))[0] == 0
    (result,) = stored(folder)
    assert [result[name]["outcomes"]["failed"] for name in ("control", "adapted")] == [0, 1]


@pytest.mark.parametrize("key", [KEY, None])
def test_a_server_gets_nothing_from_the_users_openai_settings(key, served, monkeypatch):
    def received():
        served.received.clear()
        with closing(server.ServerBackend(f"http://127.0.0.1:{served.server_port}", "ours", key, 5, "")) as backend:
            backend.run([Request("Hello", False, 9)])
            backend.run([Request("", True, 9, ROWS[0]["messages"][:2])])
        return list(served.received)

    without_settings = received()
    names = ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET")
    settings = {f"OPENAI_{name}": "private" for name in names}
    settings["OPENAI_CUSTOM_HEADERS"] = "Authorization: Bearer private\nX-Gateway-Key: private"
    settings["OPENAI_BASE_URL"] = f"http://127.0.0.1:{served.server_port}/private"
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert received() == without_settings
    assert [headers["authorization"] for _, headers in without_settings] == [f"Bearer {key or 'none'}"] * 3
    assert {name: os.environ[name] for name in settings} == settings


def test_a_server_gets_each_image_in_its_place(served):
    question = {"type": "text", "text": "Which?"}
    messages = [{"role": "user", "content": [{"type": "image"}, question]}, ROWS[0]["messages"][1]]
    request = Request("", True, 99, messages, images=[LazyImage(Image.new("RGB", (2, 2), "red"))])
    with closing(server.ServerBackend(f"http://127.0.0.1:{served.server_port}", "ours", None, 5, "")) as backend:
        assert backend.run([request]).completions[0].outcome == "complete"
    (sent,), rest = take_images(served.bodies[0]["messages"], [], Path())[::-1]
    assert rest == messages and sent.open().getpixel((0, 0)) == (255, 0, 0)


def test_a_server_without_the_model_names_those_that_it_has(bench, served):
    code, _, err = bench(*on(served), "--served-name", "mine")
    assert (code, "['control', 'ours'], not 'mine'" in err, served.asked) == (2, True, [])


def test_missing_cache_counts_are_unknown_and_other_prompt_counts_give_a_warning(bench, served, folder):
    code, out, err = bench(*on(served))
    (result,) = stored(folder)
    assert (code, result["control"]["tokens_cached"], "unknown" in out) == (0, None, True)
    assert f"For {result['miscounted_prompts']} prompts, the engine counted other tokens" in err


def test_the_repetition_penalty_is_turned_off_where_the_server_allows(bench, served, caplog):
    bench(*on(served))
    assert {(body["repetition_penalty"], body["repeat_penalty"]) for body in served.bodies} == {(1, 1)}
    served.strict = True
    (result,) = json.loads(bench(*on(served), "--json")[1])
    assert (result["adapted"]["outcomes"]["complete"], "repetition penalty stays on" in caplog.text) == (8, True)


@pytest.mark.parametrize(
    ("opening", "delta"),
    [
        ("<think>\nHm.\n</think>\n\n", {"reasoning_content": "Hm.\n"}),
        ("<think>\nHm.\n</think>\n\n", {"reasoning": "Hm."}),
        ("<think>\nHm.\n</think>\n\n", {"reasoning": "Another trace, and the same answer."}),
        ("<think>\n\n</think>\n\n", {}),
        ("<pad>", {}),
    ],
)
def test_reasoning_in_its_own_field_and_stripped_special_tokens_are_no_errors(opening, delta, bench, served):
    served.first_deltas = [delta]
    rows = [toys.chat(question, opening + answer) for question, answer in ANSWERS.items()]
    (result,) = json.loads(bench(*on(served), "--json", rows=rows)[1])
    assert result["adapted"]["quality"]["exact_match"] == 1


def test_a_rendered_chat_goes_without_the_bos_that_the_server_adds(bench, served, folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + toys.TEMPLATE)
    bench(*on(served), rows=[{**row, "tools": [{"name": "look"}]} for row in ROWS])
    sent = [body for body in served.bodies if "look" in body["prompt"]]
    assert {(body["prompt"][:12], body.get("add_special_tokens")) for body in sent} == {("<|im_start|>", None)}


def test_ollama_is_timed_on_chats_and_not_on_those_that_it_would_template_twice(bench, served):
    served.fingerprint = "fp_ollama"
    assert bench(*on(served))[0] == 0
    code, _, err = bench(*on(served), rows=[{**row, "tools": [{"name": "look"}]} for row in ROWS])
    assert (code, "a second time" in err) == (2, True)


def test_an_engine_is_sized_for_its_requests():
    def ids_of(text, chat):
        return text.split()

    workload = Workload([Request("word " * 300, False, 50), Request("word", False, 600)], 16)
    assert [context_length(workload, ids_of, limit) for limit in (None, 40_960, 320)] == [601, 601, 320]
    assert context_length(Workload([Request("word", False, 5)], 1), ids_of, None) == 8192 + 24  # The longest probe.
    with pytest.raises(VocabXError, match="300 tokens"):
        context_length(workload, ids_of, 256)
    llama_8b = LlamaConfig(num_hidden_layers=32, num_key_value_heads=8, head_dim=128)
    assert 16 * 401 * 131_072 < cache_bytes(llama_8b, 401, 16, 2) < 1.5e9


class Metered:
    """An engine whose times follow known prices, with no clock."""

    def __init__(self, n_generated, outcomes=("complete",)):
        self.n_generated, self.outcomes, self.seen = n_generated, outcomes, []

    def run(self, requests):
        (request,) = requests
        outcome = self.outcomes[len(self.seen) % len(self.outcomes)]
        n_generated = request.max_tokens if request.forced else self.n_generated if outcome == "complete" else 1
        n_prompt = len(request.prompt.split())
        seconds = n_prompt * (0.1 if request.prompt in self.seen else 1) + 12 * n_generated
        self.seen.append(request.prompt)
        return Batch(seconds, [Completion(outcome, "a", n_prompt, 0, n_generated, seconds, 1)])

    def describe(self):
        return {}

    def head_row_seconds(self, batch_size):
        return 0.001


def summary(folder, adapted, tariff=None):
    cases = [Case(Request(f"question {i}", False, 99), "a") for i in range(8)]
    run = Bench({"control": Metered(50), "adapted": adapted}, cases, 1, 4, 2)
    run.run(fit_prices=True)
    return run.summary(Report.load(folder / "vocabx_report.json"), Engine(), tariff)


def test_the_fit_recovers_the_prices_in_a_form_that_prices_reads(adapted_folder):
    result = summary(adapted_folder, Metered(20))
    expected = {"prompt_token": 1, "cached_prompt_token": 0.1, "answer_token": 12, "head_row": 0.001}
    assert result["seconds_per"] == pytest.approx(expected)
    assert Prices(**result["prices"]) == Prices(assistant=12, head_row=0.001)
    assert result["time_saved"]["median"] == pytest.approx(1 - 242 / 602, abs=1e-3)


def test_the_saving_in_money_follows_the_measured_times(adapted_folder, bench):
    result = summary(adapted_folder, Metered(20), ServingPrice(3.6, 100, training_hours=20))
    expected = {"control_per_month": 1806, "saved_per_month": 1080, "training_cost": 72, "payback_days": 2}
    assert result["money"] == pytest.approx({"requests_per_day": 100, **expected}, rel=1e-3)
    assert "1,080.00 less. The fine-tune cost 72.00 at that price, and pays for itself in 2.0 days" in (
        serving_table(result).caption
    )
    slower = summary(adapted_folder, Metered(60), ServingPrice(3.6, 100, training_hours=20))
    assert (slower["money"]["payback_days"], "never pays" in serving_table(slower).caption) == (None, True)
    assert "money" not in summary(adapted_folder, Metered(20, ("truncated",)), ServingPrice(3.6, 100))
    assert "needs both" in bench("--control", "any", "--requests-per-day", 100)[2]


@pytest.mark.parametrize("outcome", ["truncated", "empty", "failed"])
def test_answers_that_are_not_complete_are_never_savings(outcome, adapted_folder):
    result = summary(adapted_folder, Metered(50, ("complete", outcome)))
    assert (result["adapted"]["outcomes"][outcome], result["time_saved"]["max"]) == (4, 0)
    assert result["adapted"]["seconds_per_request"]["min"] > result["control"]["seconds_per_request"]["max"]


def test_on_transformers_untrained_models_are_timed_and_claim_no_saving(bench, base_folder, folder, vocabx, data_file):
    code, out, _ = bench("--control", base_folder, "--batch-size", 1, "--batch-size", 4, "--max-tokens", 5)
    results = stored(folder)
    assert (code, [result["batch_size"] for result in results]) == (0, [1, 4])
    assert "No saving is claimed" in " ".join(out.split())
    for result in results:
        assert (result["adapted"]["outcomes"]["truncated"], result["adapted"]["tokens_out"]) == (8, 40)
        assert result["adapted"]["tokens_in"] < result["control"]["tokens_in"]
        assert result["adapted"]["engine"]["peak_memory_gb"] > 0
    assert vocabx("verify", folder)[0] == 0


def test_stored_prices_feed_the_next_build(vocabx, base_folder, data_file, folder):
    report = Report.load(folder / "vocabx_report.json")
    report.add_serving(summary(folder, Metered(20)))
    report.save(folder)
    flags = ["--prices", folder / "vocabx_prices.json", "--vocab-size", 1024, "--json"]
    cost = json.loads(vocabx("analyze", "--model", base_folder, "--data", data_file, *flags)[1])["cost"]
    assert (cost["prices"]["assistant"], cost["head_factor"]) == (12, pytest.approx(1 - 480 * 0.001 / 12))


def test_each_batch_size_takes_new_rows_and_a_label_keeps_runs_apart(bench, served, folder):
    bench(*on(served), "--batch-size", 1, "--batch-size", 2, "--repeats", 1)
    assert len({text for _, text, _ in served.asked}) == 8
    for label in ("speculating", "speculating", ""):
        bench(*on(served), "--label", label)
    assert [(run["batch_size"], run["label"]) for run in stored(folder)] == [(2, ""), (1, "speculating"), (1, "")]


def test_training_further_clears_what_was_measured_on_the_old_weights(bench, served, folder, tmp_path):
    bench(*on(served))
    sft(str(folder), None, ROWS, config(tmp_path / "more"), callbacks=[VocabXCallback()]).train()
    assert (len(stored(folder)), stored(tmp_path / "more")) == (1, [])


def test_timing_two_adapted_models_leaves_the_folder_alone_and_calls_neither_a_control(
    vocabx, adapted_folder, data_file, tmp_path, bench_in_process
):
    folder = shutil.copytree(adapted_folder, tmp_path / "second")
    flags = ("--data", data_file, "--requests", 1, "--repeats", 1, "--max-tokens", 2)
    code, out, _ = vocabx("bench", "--control", adapted_folder, "--adapted", folder, *flags)
    assert (code, "Baseline" in out, "control" in out.lower()) == (0, True, False)
    assert toys.contents(folder) == toys.contents(adapted_folder)
