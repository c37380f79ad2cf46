"""Run the snippets of the README and the docs on tiny models, and follow their links."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import toys
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import vocabx_hf
from vocabx_hf.publish.verify import assert_valid

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8")))
    ]


@pytest.mark.parametrize("code", snippets("python"))
def test_a_python_snippet_runs(code, base_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = toys.completions(toys.tickets(40))
    names = {
        **{name: getattr(vocabx_hf, name) for name in vocabx_hf.__all__},
        "SFTTrainer": SFTTrainer,
        "model": AutoModelForCausalLM.from_pretrained(base_folder),
        "base_tokenizer": AutoTokenizer.from_pretrained(base_folder),
        "examples": Dataset.from_list(rows),
        "config": SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to="none"),
    }
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(base_folder)), names)
    if "out/tickets" in code:
        assert_valid(tmp_path / "out" / "tickets")
    if "model=model" in code or "(model," in code:
        assert names["model"].config.vocabx["fingerprint"]


@pytest.mark.parametrize("code", snippets("sh"))
def test_a_shell_snippet_runs(code, vocabx, base_folder, adapted_folder, tmp_path, monkeypatch, bench_in_process):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(adapted_folder, "DIR")
    Path("DIR/vocabx_prices.json").write_text('{"assistant": 30}')
    rows = [toys.chat(f"Play song {i}", f'{{"intent": "{"ab"[i % 2]}", "value": "song {i}"}}') for i in range(60)]
    meanings = dict.fromkeys(("M", "MODEL", "CONTROL", "Qwen/Qwen3-0.6B"), base_folder)
    meanings |= dict.fromkeys(("D", "DATA", "train.jsonl"), toys.write_examples(tmp_path / "train.jsonl", rows))
    toys.write_examples(tmp_path / "test.jsonl", rows[:4])
    if "gguf" in code:
        shutil.rmtree("DIR")
        vocabx("adapt", "--model", base_folder, "--data", meanings["D"], "-o", "DIR")
    for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "vocabx":
            brief = ["--requests", 1, "--repeats", 1] if words[0] == "bench" else []
            unclear = words[0] == "evaluate"  # On four examples.
            assert vocabx(*(meanings.get(word, word) for word in words), *brief)[0] == unclear
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
        else:
            assert (program, words[0]) == ("vllm", "serve"), "Only `make test-vllm` runs this."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
