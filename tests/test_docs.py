"""Run the snippets of the README and the docs, and the notebook, on tiny models. Follow the pages' links."""

import ast
import json
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import toys
import typer
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import vocabx_hf
from vocabx_hf.cli import app
from vocabx_hf.publish.verify import assert_valid

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
NOTEBOOK = ROOT / "examples" / "tutorial.ipynb"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = typer.main.get_command(app).commands


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", read(page))


def snippets(language):
    """The tutorial's steps build on each other, so they run as its notebook."""
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        if page != TUTORIAL
        for number, code in enumerate(blocks(page, language))
    ]


@pytest.fixture
def working_folder(base_folder, adapted_folder, tmp_path, monkeypatch):
    """It has stand-ins for the files that the tutorial leaves, which the other pages use."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapted_folder, "tickets")
    shutil.copytree(base_folder, "tickets-control")
    Path("tickets/vocabx_prices.json").write_text('{"assistant": 30}')
    answers = [{"order_number": 1000 + i, "assigned_team": "ab"[i % 2]} for i in range(60)]
    rows = [toys.chat(f"Order {answer['order_number']} is late.", json.dumps(answer)) for answer in answers]
    toys.write_examples(tmp_path / "train.jsonl", rows[4:])
    toys.write_examples(tmp_path / "test.jsonl", rows[:4])
    return tmp_path


@pytest.mark.parametrize("code", snippets("python"))
def test_a_python_snippet_runs(code, base_folder, working_folder):
    names = {
        **{name: getattr(vocabx_hf, name) for name in vocabx_hf.__all__},
        "SFTTrainer": SFTTrainer,
        "model": AutoModelForCausalLM.from_pretrained(base_folder),
        "base_tokenizer": AutoTokenizer.from_pretrained(base_folder),
        "examples": Dataset.from_list(toys.completions(toys.tickets(40))),
        "config": SFTConfig("out/model", max_steps=1, use_cpu=True, bf16=False, report_to="none"),
    }
    exec(code.replace(REAL_MODEL, str(base_folder)), names)
    if "out/tickets" in code:
        assert_valid(working_folder / "out" / "tickets")
    if "model=model" in code or "(model," in code:
        assert names["model"].config.vocabx["fingerprint"]


@pytest.mark.parametrize("code", snippets("sh"))
def test_a_shell_snippet_runs(code, vocabx, base_folder, working_folder, bench_in_process):
    if "gguf" in code:  # The export needs a model that was trained with token dropout.
        vocabx("adapt", "--model", base_folder, "--data", "train.jsonl", "-o", "tickets", "--overwrite")
    for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "vocabx":
            brief = ["--requests", 1, "--repeats", 1] if words[0] == "bench" else []
            unclear = words[0] == "evaluate"  # On four examples.
            exit_code, _, errors = vocabx(*(base_folder if word == "MODEL" else word for word in words), *brief)
            assert exit_code == unclear, errors
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
        else:
            assert (program, words[0]) == ("vllm", "serve"), "Only `make test-vllm` runs this."


def test_the_notebook_is_the_tutorial():
    notebook_of = runpy.run_path(ROOT / "docs" / "tools" / "notebook.py")["notebook_of"]
    assert json.loads(read(NOTEBOOK)) == notebook_of(read(TUTORIAL)), "Run `make notebook`."


def test_the_notebook_leads_from_no_files_to_a_verdict_and_a_file_to_serve(vocabx, base_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads(read(NOTEBOOK))["cells"]:
        if cell["cell_type"] != "code":
            continue
        code = "".join(cell["source"]).replace(REAL_MODEL, str(base_folder))
        if code.startswith("!vocabx "):
            words = shlex.split(code)[1:]
            unclear = words[0] == "evaluate"  # A tiny control gets nothing right.
            exit_code, _, errors = vocabx(*words)
            assert exit_code == unclear, errors
        else:
            exec(code, names)
    assert json.loads(read(tmp_path / "tickets" / "vocabx_report.json"))["evaluation"]["verdict"] == "unclear"
    assert (tmp_path / "gguf" / "tickets.gguf").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_are_not_run_have_real_flags(page):
    lines = [line for code in blocks(page, "bash") for line in code.splitlines()]
    for line in [*lines, *re.findall(r"`(vocabx \w[^`]*)`", read(page))]:
        program, *words = line.split()
        if program == "vocabx" and words[0] != "sft":  # Its flags are TRL's.
            known = {flag for each in COMMANDS[words[0]].params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if word.startswith("-")} <= {*known, "--help"}, line


def test_the_reference_lists_every_name_and_command():
    page = read(ROOT / "docs" / "reference.md")
    names = [*vocabx_hf.__all__, *(f"vocabx {command}" for command in COMMANDS)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_troubleshooting_quotes_real_messages():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(read(path))))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r'(?m)^\| (".*?") \|', read(ROOT / "docs" / "troubleshooting.md"))
    quotes = [quote for cell in cells for quote in re.findall(r'"(.*?)"', cell)]
    assert quotes
    assert [quote for quote in quotes if quote not in strings] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(target))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
