import csv
import json

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.protection import pii
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report import ListedToken, Report

# Made up, and joined here so that no scanner takes them for real.
ALWAYS = ["zelda.quixote@vexample.org", "hf_" + "Qz7Xk" * 7, "sk-" + "proj-Zq9Jx4Wv" * 3, "AKIA" + "QZXJ7" * 3 + "Q"]
BY_DEFAULT = ["+1 (415) 555-0173", "4929 1736 5820 9947", "020 7946 0958", "9f86d081884c7d659a2feaa0c55ad015"]


@pytest.mark.parametrize(
    ("preset", "secret"), [*(("safe", s) for s in ALWAYS + BY_DEFAULT), *(("max", s) for s in ALWAYS)]
)
def test_a_private_string_is_in_no_token_and_no_file_however_often_it_repeats(preset, secret, tmp_path):
    rows = [
        toys.chat(
            f"Case {i}: please use {secret} from now on", json.dumps({"to": secret if i % 2 else "nobody", "n": i})
        )
        for i in range(80)
    ]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), preset=preset, learn_prompts=True)
    trainer.train_from_iterator(rows).save_pretrained(tmp_path)
    write_report(trainer.report, tmp_path)
    tokens = [token.text for token in trainer.report.new_tokens]
    assert any("please use" in token for token in tokens)
    assert not [token for token in tokens for at in range(len(secret) - 3) if secret[at : at + 4] in token]
    for path in tmp_path.iterdir():
        assert secret not in path.read_text()


@pytest.mark.parametrize(
    "text",
    [
        "2019-03-01", "3.14159265", "1987-1988", "condition_description", "getElementsByTagName", "1,250,000",
        "1-10007919-2", "12:30:45", "version 1.2.3", "x[::2]", "sorted(key=operator.itemgetter(1))", '"key": "C major"',
        '"password": null', '"password": {"type": "string"}', "max_tokens=100000", '"intent": "reset_password"',
    ],
)  # fmt: skip
def test_ordinary_strings_are_not_private(text):
    assert private_spans(f"see {text} here", strict=True) == []


def test_no_row_is_quoted_unless_asked(tmp_path):
    rows = toys.tickets()
    for example in (None, rows[0]["messages"][-1]["content"]):
        trainer = VocabXTokenizerTrainer(toys.tokenizer(), example=example)
        trainer.train_from_iterator(rows)
        shown = "".join(trainer.report.example["after"])
        write_report(trainer.report, tmp_path)
        written = shown + "".join(path.read_text() for path in tmp_path.iterdir())
        quoted = [row for row in rows if json.loads(row["messages"][-1]["content"])["customer"] in written]
        assert quoted == (rows[:1] if example else [])


def test_an_address_is_found_after_a_long_clause_without_spaces():
    text = "请" * 200 + "jo@example.org"
    assert [end for _, end in private_spans(text, strict=False)] == [len(text)]


@pytest.mark.parametrize(
    ("preset", "before", "secret"),
    [
        *(("max", "Here:\\n", secret) for secret in ALWAYS),
        ("max", "", r"info@m\u00fcller.example"),
        ("max", "?to=", "jo%40example.org"),
        ("safe", "SECRET_KEY=", "abcdefghijklmnop"),
        ("safe", "aws_secret_access_key = ", "zQalrXUtnFEMI/KMDENG/bPxRfiCYMADEUPKEY"),
        ("safe", "", "+1 (415) 555 - 0173"),
        ("safe", "", "4111  1111  1111  1111"),
    ],
)
def test_private_strings_are_found_whole_as_people_and_json_write_them(preset, before, secret):
    text = f"See {before}{secret} now"
    assert any(secret in text[start:end] for start, end in private_spans(text, preset == "safe"))


LABELLED = [
    "<password>X</password>", "**Password:** X", '{"passwords": ["X"]}', '{"passwords": [\n  "other",\n  "X"\n]}',
    "password:  X", "password is X", "The password for the staging db is X", "API key: X", "Uid=jo;Pwd=X;", "?token=X",
    "https://example.org/?a=1&key=X", "Password:\nX", "| password | X |", "login --password X", "DB_PASS=X", "token: X",
    '{\\"api_key\\": \\"X\\"}', 'password = "two X"', '{"name": "password", "value": "X"}', "setPassword('X')",
    '<add key="Password" value="X"/>', "'secret' => 'X'", "senha: X", "密码：X", "Authorization: Basic X",
    '{"Authorization": "Token X"}', "curl -s -u jo:X host", "redis://:X@host",
]  # fmt: skip
ADDRESSES = [
    "10.0.0.17",
    "203.0.113.9",
    "3c:22:fb:9a:be:ef",
    "3C-AB-FB-DA-BE-EF",
    "3cab.fbda.beef",
    "fe80::1ff:fe23:4567",
]


@pytest.mark.parametrize("form", LABELLED)
def test_a_labelled_secret_is_found_though_it_is_only_letters(form):
    text = f"See {form.replace('X', 'zebraquilt')} now"
    assert any("zebraquilt" in text[start:end] for start, end in private_spans(text, strict=True))


@pytest.mark.parametrize("address", ADDRESSES)
def test_a_network_address_is_found_whole(address):
    text = f"The host is at {address}. Try it"
    assert [text[start:end] for start, end in private_spans(text, strict=True)] == [address]


def test_labelled_secrets_and_addresses_reach_no_file_from_a_prompt_or_as_a_decision(tmp_path):
    secrets = [f"zebra{a}{b}quilt" for a in "aeiou" for b in "lmnrst"][: len(LABELLED)]
    lines = [form.replace("X", secret) for form, secret in zip(LABELLED, secrets, strict=True)] + ADDRESSES
    rows = [
        toys.chat(
            f"Case {i}\n" + "\nand also ".join(lines),
            json.dumps({"password": secrets[i % 2], "host": ADDRESSES[i % 2]}),
        )
        for i in range(40)
    ]
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    trainer.train_from_iterator(rows).save_pretrained(tmp_path)
    write_report(trainer.report, tmp_path)
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    assert trainer.report.new_tokens
    assert not [secret for secret in ("zebra", "quilt", *ADDRESSES) if secret in written]


@pytest.mark.parametrize("prefix", ["shpat_", "glrt-", "dop_v1_", "SG.", "xapp-1-", "lin_api_", "hvs.", "api_org_"])
def test_a_vendors_prefix_is_enough_under_either_preset(prefix):
    assert private_spans(f"use {prefix}{'abed' * 8} now", strict=False) == [(4, 36 + len(prefix))]


PIECES = [
    "jo@example.org", "sk-" + "a1" * 12, "Bearer " + "x" * 20, "+1 (555) 010-9999", "０１２３４５６７８",
    "API_Key=hunter22", "aB3dE5fG7hI9jK1lM", "https://jo:pw@host", "-----END", "\n", " ", "12",
    "-----BEGIN PRIVATE KEY-----\nabc\ndef\n",
    "İ plain words " * 6, "2019-03-01", "\\n", *ADDRESSES, *(form.replace("X", "zebraquilt") for form in LABELLED),
]  # fmt: skip


@pytest.mark.parametrize("strict", [True, False])
@given(parts=st.lists(st.sampled_from(PIECES), max_size=12))
def test_looking_only_near_hints_misses_nothing(strict, parts):
    text = "".join(parts)
    patterns = [pii._ADDRESS, pii._KNOWN_CREDENTIALS, pii._ANNOUNCED]
    patterns += [pii._KEYS, pii._LABELLED, pii._LONG_NUMBER, pii._NETWORK_ADDRESS] * strict
    hidden = {at for start, end in private_spans(text, strict) for at in range(start, end)}
    assert hidden >= {at for pattern in patterns for match in pattern.finditer(text) for at in range(*match.span())}


def test_no_token_is_a_formula_to_a_spreadsheet_and_the_table_loads_again(tmp_path):
    texts = ["=1+1", "+1+2", "-2+3", "@SUM(1,2)", " =1", '"', 'a"', '"=1', 'a",=1', "\t=1", '{"a": "', "a\\"]
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    trainer.train_from_iterator(toys.tickets(10))
    trainer.report.new_tokens = [ListedToken(text, "decision", 1, 1.0) for text in texts]
    trainer.report.save(tmp_path)
    lines = (tmp_path / "vocabx_tokens.tsv").read_text().splitlines(keepends=True)
    assert [len(row) for row in csv.reader(lines, delimiter="\t")] == [4] * (1 + len(texts))
    for delimiter in "\t,;":
        assert not [
            cell for row in csv.reader(lines, delimiter=delimiter) for cell in row if cell.strip()[:1] in set("=+-@")
        ]
    loaded = Report.load(tmp_path / "vocabx_report.json", tmp_path / "vocabx_tokens.tsv")
    assert [token.text for token in loaded.new_tokens] == texts


@pytest.mark.parametrize(
    "template",
    ['{{"passwords": ["first", "{}"]}}', '{{"name": "password", "value": "{}"}}', "Your password is {}.", "Pwd={};"],
)
def test_a_secret_with_few_values_is_no_decision(template, tmp_path):
    secrets = ["velvetotter", "brassmango", "quietcomet"]
    rows = [toys.chat(f"Case {i}", template.format(secrets[i % 3])) for i in range(120)]
    VocabXTokenizerTrainer(toys.tokenizer()).train_from_iterator(rows).save_pretrained(tmp_path)
    published = "".join(path.read_text() for path in tmp_path.iterdir())
    report = json.loads((tmp_path / "vocabx_report.json").read_text())
    assert not [secret for secret in secrets if secret in published + "".join(report["example"]["after"])]
