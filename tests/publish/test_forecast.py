"""The forecast, `vocabx analyze`, and what the card leads with."""

import csv
import json
import os
import shutil
from pathlib import Path
from statistics import median

import pytest
import toys

from vocabx_hf.prices import ModelShape
from vocabx_hf.publish.outline import headlines, tables
from vocabx_hf.report.forecast import GPUS, Roofline
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.vocabulary.remaining import _n_tokens_of_disorder

LLAMA_8B = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
MONEY = ("--price-per-hour", 2.5, "--requests-per-day", 10**8)


def roofline(gpu="h100", vocab_size=128256, **config):
    return Roofline(ModelShape.from_config(LLAMA_8B | config), GPUS[gpu], vocab_size)


def test_one_request_takes_as_long_as_reading_the_weights_for_each_token():
    by_hand = 100 * (2 * 7.505e9 / (0.8 * 3.35e12) + 32 * 30e-6)
    assert roofline().seconds(0, 100, 1) == pytest.approx(by_hand, rel=0.002)
    assert roofline(vocab_size=32768).seconds(0, 100, 1) == pytest.approx(0.955 * by_hand, rel=0.002)


def test_requests_that_do_not_fit_wait_and_a_batch_reads_more_experts():
    assert roofline("l4").seconds(4000, 100, 128) == pytest.approx(2 * roofline("l4").seconds(4000, 100, 64))
    experts = {"num_local_experts": 4, "num_experts_per_tok": 1}
    assert roofline("l4", **experts).seconds(10, 10, 1) is None
    assert roofline(**experts).seconds(10, 100, 1) == roofline().seconds(10, 100, 1)
    assert roofline(**experts).seconds(10, 100, 16) > 2.5 * roofline().seconds(10, 100, 16)


@pytest.mark.skipif(
    "VOCABX_TIMINGS" not in os.environ, reason="VOCABX_TIMINGS names no table of Llama-3.1-8B's timings"
)
def test_the_forecast_is_near_published_timings():
    measured, forecast = {}, {}
    for row in csv.DictReader(Path(os.environ["VOCABX_TIMINGS"]).read_text().splitlines()):
        if row["engine"] == "trtllm":
            load = tuple(int(row[name]) for name in ("prompt_tokens", "answer_tokens", "concurrency"))
            measured[load] = (float(row["ms_to_first_token"]) + (load[1] - 1) * float(row["ms_per_answer_token"])) / 1e3
            forecast[load] = roofline().seconds(*load)
    assert median(abs(forecast[load] / measured[load] - 1) for load in measured) < 0.05
    for prompt, _, at_once in measured:
        short, long = (prompt, 128, at_once), (prompt, 512, at_once)
        assert forecast[short] / forecast[long] == pytest.approx(measured[short] / measured[long], abs=0.03)


@pytest.fixture
def job(base_folder, data_file):
    return ["--model", base_folder, "--data", data_file]


def test_analyze_answers_in_one_screen(vocabx, job):
    code, out, err = vocabx("analyze", *job, "--gpu", "RTX 4090", *MONEY)
    assert code == 0
    assert len((out + err).splitlines()) <= 30
    assert all(words in out for words in ("After, ", "one RTX 4090", "Estimated", "Cost a month", 'Protected: "'))


def test_the_json_has_the_forecast_for_a_card_of_ones_own_and_it_can_set_the_prices(vocabx, job):
    flags = ("--gpu", "bandwidth=1,tflops=1", "--prices", "forecast:128", *MONEY, "--json")
    report = json.loads(vocabx("analyze", *job, *flags)[1])
    assert [row["concurrency"] for row in report["forecast"]] == [1, 16, 128]
    for row in report["forecast"]:
        assert row["time_saved"] == pytest.approx(100 * (1 - row["seconds"] / row["control_seconds"]), abs=0.2)
        hours = 30 * 10**8 / row["control_requests_per_second"] / 3600
        assert row["saved_per_month"] == pytest.approx(2.5 * hours * row["time_saved"] / 100, rel=0.01)
    assert report["cost"]["prices"]["head_row"] > 0
    assert roofline().prices(1).assistant > roofline().prices(16).assistant > roofline().prices(128).assistant > 1


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--gpu", "t4"], "Name one of l4"),
        (["--gpu", "bandwidth=900"], "tflops=N"),
        (["--gpu", "bandwidth=0,tflops=nan"], "above 0"),
        (["--price-per-hour", 2], "needs both"),
    ],
)
def test_a_forecast_that_cannot_be_made_says_why(flags, advice, vocabx, job):
    code, _, err = vocabx("analyze", *job, *flags)
    assert (code, advice in err) == (2, True)


def test_a_model_without_a_config_or_too_large_for_the_card_gets_no_forecast(vocabx, job, tmp_path):
    assert "do not fit" in vocabx("analyze", *job, "--gpu", "bandwidth=1,tflops=1,memory=1e-6")[2]
    toys.tokenizer().save_pretrained(tmp_path)
    assert "config.json" in vocabx("analyze", *job, "--model", tmp_path, "--gpu", "h100")[2]


def test_an_adapted_model_fails_below_a_saving(vocabx, adapted_folder, data_file):
    job = ("analyze", "--model", adapted_folder, "--data", data_file, "--fail-below")
    assert vocabx(*job, 20)[0] == 0
    code, _, err = vocabx(*job, 99)
    assert (code, "is below 99%" in err) == (1, True)


@pytest.mark.parametrize(
    ("opening", "advice"), [("", "Nothing is left to fuse"), ("<think>\n\n</think>\n\n", '"enable_thinking": false')]
)
def test_the_advice_for_labels_of_one_token_is_true_of_them(opening, advice, vocabx, base_folder, tmp_path):
    base = shutil.copytree(base_folder, tmp_path / "base")
    tokenizer = toys.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(base)
    rows = [toys.chat(f"Is {i} odd?", opening + "ab"[i % 2]) for i in range(150)]
    _, out, err = vocabx("analyze", "--model", base, "--data", toys.write_examples(tmp_path / "d.jsonl", rows))
    assert advice in out
    assert not any(words in out + err for words in ("Little of what", "same order", "add examples"))


def test_only_another_order_of_the_same_keys_that_takes_more_tokens_counts_as_disorder():
    assert _n_tokens_of_disorder({("a", "b"): [3, 3], ("b", "a"): [5, 6], ("a", "c"): [9]}) == 5
    assert _n_tokens_of_disorder({("a", "b"): [3, 5], ("b", "a"): [4]}) == 0


def test_the_card_leads_with_the_forecast_and_drops_what_says_nothing(vocabx, job, tmp_path):
    vocabx("build", *job, "--gpu", "l4", *MONEY, "-o", tmp_path)
    opening = (tmp_path / "README.md").read_text().partition("## Use")[0]
    assert all(words in opening for words in ("less time", "estimated for one L4", "less a month"))

    report = stored_report(str(tmp_path))
    seconds = {"seconds_per_request": {"median": 1}}
    run = {"finished": True, "time_saved": {"median": 0.4}, "control": seconds, "adapted": seconds, "data": "requests"}
    run |= {"backend": "vllm", "batch_size": 1, "prefix_caching": None, "label": "", "speculation": False}
    report.serving = [run]
    assert [(figure, "measured" in basis) for figure, _, basis in headlines(report)[1:]] == [("40%", True)]

    report.serving, report.protected["keys"] = [], []
    for pair in (report.rows, report.parameters):
        pair["after"] = pair["before"]
    assert not {"Size", "What was protected"} & {table.title for table in tables(report)}
