"""What the product must save on real data. These run where the corpora and Qwen3's tokenizer are at hand."""

import json
import re

import real
from transformers import AutoTokenizer

from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.checks import split_text


def build(vocabx, corpus, output, *flags):
    data, model = real.path("VOCABX_CORPORA", corpus), real.path("VOCABX_TOKENIZERS", "qwen3")
    flags += ("--data", data / "train.jsonl.gz", "--eval-data", data / "test.jsonl.gz", "--json")
    report = json.loads(vocabx("build", "--model", model, "-o", output, *flags)[1])
    assert vocabx("verify", output)[0] == 0
    return report, Source(str(data / "test.jsonl.gz"))


def test_contracts_take_45_percent_fewer_tokens_in_65536_rows(vocabx, tmp_path):
    report, _ = build(vocabx, "contracts", tmp_path, "--preset", "max")
    assert (report["rows"]["before"], report["rows"]["after"]) == (151_669, 65_536)
    assert saving(report["tokens"]["total"]) >= 0.45


def test_essays_take_60_percent_fewer_answer_tokens_and_every_grade_is_its_own_token(vocabx, tmp_path):
    report, rows = build(vocabx, "essays_pt", tmp_path)
    assert saving(report["tokens"]["fields"]["assistant"]) >= 0.6
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for answer in (row.messages[-1]["content"] for row in rows):
        assert [piece for piece in split_text(tokenizer, answer) if piece.isdigit()] == re.findall(r"\d+", answer)
