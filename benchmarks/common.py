"""What the benchmarks share: timing a process, keeping finished results, and printing a table."""

import hashlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
RESULTS = HERE / "results"
VOCABX = Path(sys.executable).with_name("vocabx")


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def key_of(options, data, uses_product=True):
    """What a result or a trained model depends on. If any of it changes, the work is done again."""
    key = {"options": digest(options), "data": digest(data)}
    key |= {package: version(package) for package in ("torch", "transformers", "trl") if find_spec(package)}
    if uses_product:
        key["code"] = digest([path.read_text(encoding="utf-8") for path in sorted(HERE.parent.glob("src/**/*.py"))])
    return key


def timed(*command, cap_gb=None):
    """(standard output, seconds, peak memory in GB) of a whole process. `cap_gb` limits its data segment."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (cap_gb * 10**9,) * 2)

    start = time.monotonic()
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True, preexec_fn=cap_gb and cap) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return output, round(time.monotonic() - start, 1), round(usage.ru_maxrss * 1024 / 1e9, 2)


def splits(corpora, name):
    return [Path(corpora, name, f"{split}.jsonl.gz") for split in ("train", "test")]


def build(tokenizer, train, *flags, folder=None, cap_gb=None):
    """The tokens by field that `vocabx build` reports, and what it took."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [VOCABX, "build", "--model", tokenizer, "--data", train, "-o", folder or scratch, "--json", *flags]
        output, seconds, peak = timed(*command, cap_gb=cap_gb)
    return {"tokens": json.loads(output)["tokens"], "seconds": seconds, "gb": peak}


def peer(*arguments):
    return timed(sys.executable, HERE / "bpe_baselines.py", *arguments)


@cache
def key_of_arguments():
    """Of the script's arguments. A file or a folder among them counts by its contents, and not by its name."""
    options, contents = [], []
    for argument in sys.argv[1:]:
        path = Path(argument)
        files = [file for file in sorted([path, *path.rglob("*")]) if file.is_file()]
        contents += [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        options.append(None if files else argument)
    return key_of(options, contents)


def stored(benchmark, name, measure):
    """The result from results/, if this code measured it on these arguments. Otherwise it is measured and kept."""
    path, keys, label = RESULTS / f"{benchmark}.json", RESULTS / "keys.json", f"{benchmark}: {name}"
    key = digest(key_of_arguments())
    if name not in _read(path) or _read(keys).get(label) != key:
        _add(path, name, measure())
        _add(keys, label, key)
    return _read(path)[name]


def _read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def _add(path, name, value):
    lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in (_read(path) | {name: value}).items())
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def print_table(header, rows):
    """Markdown, a row at a time."""
    print("\n|", " | ".join(header), "|\n| --- |" + " ---: |" * (len(header) - 1))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def percent(pair):
    return 100 * (1 - pair["after"] / pair["before"])
