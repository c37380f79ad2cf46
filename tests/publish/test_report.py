import html
import json
import os
import re
import shutil
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import toys
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from vocabx_hf import VocabXError, VocabXTokenizerTrainer
from vocabx_hf.cli.printing import print_tables, print_tokens
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report import Report, json_schema, printable

SAMPLE = Path(__file__).parents[2] / "model_cards" / "demo"
SCHEMA = json.loads(files("vocabx_hf").joinpath("report.schema.json").read_text())
HOSTILE = "<script>alert(x)</script> | `a` {{ b }} $c$ [bold]d[/e] \x1b[H\n---\nlicense: evil <!-- vocabx: end -->"


def load(folder):
    return Report.load(folder / "vocabx_report.json", folder / "vocabx_tokens.tsv")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    rows = [toys.chat(f"{i}{HOSTILE}{i}", json.dumps({"<b>|`{{$": i % 3})) for i in range(60)]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), learn_prompts=True)
    trainer.train_from_iterator(rows)
    assert HOSTILE in [token.text for token in trainer.report.new_tokens]
    write_report(trainer.report, folder)
    return folder


def test_reports_follow_the_schema_and_open_whole(adapted_folder, hostile, tmp_path):
    for folder in (adapted_folder, hostile, SAMPLE):
        jsonschema.validate(json.loads((folder / "vocabx_report.json").read_text()), SCHEMA)
        load(folder).save(tmp_path)
        for name in ("vocabx_report.json", "vocabx_tokens.tsv"):
            assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_the_shipped_schema_is_the_generated_one():
    assert json_schema() == SCHEMA, "Run `make schema`."


def test_a_damaged_report_is_refused_with_the_key_at_fault(adapted_folder, tmp_path):
    stored = json.loads((adapted_folder / "vocabx_report.json").read_text())
    del stored["tokens"]["total"]["after"]
    (tmp_path / "report.json").write_text(json.dumps(stored))
    with pytest.raises(VocabXError, match=r"not a whole report \(tokens.total.after: Field required\)"):
        Report.load(tmp_path / "report.json")


def test_a_report_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"format_version": 2}')
    with pytest.raises(VocabXError, match="Upgrade"):
        Report.load(tmp_path / "report.json")


def test_the_card_and_the_page_give_the_figures_of_the_json(adapted_folder):
    report = load(adapted_folder)
    pairs = [*report.tokens["fields"].values(), report.rows, report.parameters, report.cost["per_1000_requests"]]
    for name in ("README.md", "vocabx_report.html"):
        text = (adapted_folder / name).read_text()
        assert all(f"{pair[side]:,}" in text for pair in pairs for side in ("before", "after"))
        assert all(
            words in text for words in ("Measured on 24 held-out examples", "Estimated on", "no claim of parity")
        )
    assert not re.search(r'(src|href)="(?!data:)', (adapted_folder / "vocabx_report.html").read_text())
    assert all("<path" in (adapted_folder / f"vocabx_{name}.svg").read_text() for name in ("curve", "sources"))


def test_the_card_has_the_bases_name_and_licence_and_the_results(tmp_path):
    write_report(report := load(SAMPLE), tmp_path)
    data = ModelCard.load(tmp_path / "README.md").data
    assert (data.base_model, data.license) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "apache-2.0")
    assert "vocabx" in data.tags
    assert {result.metric_type: result.metric_value for result in data.eval_results} == {
        name: report.quality[name] for name in ("exact_match", "valid_json", "bits_per_byte")
    }


def test_a_local_base_gives_its_licence_and_not_its_path(vocabx, base_folder, data_file, tmp_path):
    vocabx("build", "--model", base_folder, "--data", data_file, "-o", tmp_path)
    data = ModelCard.load(tmp_path / "README.md").data
    assert (data.base_model, data.license) == (None, "apache-2.0")
    assert not [path for path in tmp_path.iterdir() if str(base_folder.parent) in path.read_text()]


def test_rewriting_the_card_keeps_what_the_user_wrote(hostile, tmp_path):
    card = shutil.copytree(hostile, tmp_path / "copy") / "README.md"
    card.write_text(card.read_text().replace("tags:", "language: pt\ntags:", 1) + "\nMy closing words.\n")
    write_report(load(hostile), card.parent)
    once = card.read_text()
    write_report(load(hostile), card.parent)
    assert card.read_text() == once
    assert [once.count(words) for words in ("language: pt", "My closing words.", "## Limits")] == [1, 1, 1]


def test_users_text_stays_text_in_the_card_and_the_terminal(hostile, capsys):
    card = ModelCard.load(hostile / "README.md")
    assert card.data.license is None
    assert not re.search(r"<script|\{\{|\$|\x1b", card.text)
    rendered = MarkdownIt().enable("table").render(card.text)
    assert printable(HOSTILE) in map(html.unescape, re.findall("<td><code>(.*?)</code></td>", rendered))
    assert "<script" not in rendered + (hostile / "vocabx_report.html").read_text()
    print_tables(load(hostile))
    print_tokens("Hostile", [HOSTILE])
    out = capsys.readouterr().out
    assert "[bold]d[/e] \\u001b[H\\n---" in out
    assert "\x1b" not in out


@pytest.mark.browser
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser_fits_runs_nothing_and_fetches_nothing(width, hostile):
    from playwright.sync_api import sync_playwright

    executable = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(viewport={"width": width, "height": 800})
        events = []
        page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
        for folder in (SAMPLE, hostile):
            page.goto((folder / "vocabx_report.html").as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
            assert page.locator("#after span").count() == len(load(folder).example["after"])
        assert printable(HOSTILE) in page.locator("td code").all_text_contents()
        assert (events, page.locator("script").count()) == ([], 0)
