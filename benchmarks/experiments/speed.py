"""The time and memory of `vocabx build --preset max` beside a word-level BpeTrainer, and the speed of its tokenizer."""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from benchmarks import programs
from benchmarks.experiment import Experiment, Job
from benchmarks.splits import read_rows
from benchmarks.tables import Table, stored

# How often each is built. The large ones take minutes, and vary less.
N_REPEATS = {"contracts": 5, "linux_10MB": 5, "linux_100MB": 1, "linux_1GB": 1}
# Encoding is brief, so the best of a few timings is the least noisy.
N_ENCODINGS = 3
BPE_TRAINER = Path(__file__).parents[1] / "bpe_trainer.py"


def seconds_to_encode(folder, texts):
    """On one thread."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    return min(timeit.repeat(lambda: [len(tokenizer.encode(text)) for text in texts], repeat=N_ENCODINGS, number=1))


def measure(corpus, folders):
    """The two programs run in turn, and the pair with the median ratio is kept."""
    base = folders.tokenizer("qwen3")
    train = folders.corpus(corpus, "train")
    test = folders.corpus(corpus, "test")
    texts = [row["text"] for row in read_rows(test)]
    flags = ["--model", base, "--data", train, "--eval-data", test, "--preset", "max"]
    pairs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(N_REPEATS[corpus]):
            build = programs.run_program(programs.VOCABX, "build", *flags, "-o", folder)
            bpe = programs.run_program(sys.executable, BPE_TRAINER, base / "tokenizer.json", train)
            pairs.append((build, bpe))
        encoding_speed = seconds_to_encode(base, texts) / seconds_to_encode(folder, texts)
    pairs.sort(key=lambda pair: pair[0].seconds / pair[1].seconds)
    build, bpe = pairs[len(pairs) // 2]
    return {
        "build": {"seconds": build.seconds, "gb": build.peak_gb},
        "bpe": {"seconds": bpe.seconds, "gb": bpe.peak_gb},
        "encoding_speed": encoding_speed,
    }


def speed_table(results):
    table = Table(["Corpus", "Build", "BpeTrainer", "Time ratio", "Encoding speed", "CPU"])
    for corpus in N_REPEATS:
        for result in stored(results, [corpus]):
            build = result.values["build"]
            bpe = result.values["bpe"]
            costs = ["{seconds:.0f} s, {gb:.1f} GB".format(**each) for each in (build, bpe)]
            ratios = [f"{build['seconds'] / bpe['seconds']:.1f}×", f"{result.values['encoding_speed']:.2f}×"]
            table.add([result], f"`{corpus}`", *costs, *ratios, result.machine)
    return table


EXPERIMENT = Experiment(
    name="speed",
    purpose=__doc__,
    jobs=[Job(corpus, partial(measure, corpus)) for corpus in N_REPEATS],
    tables={"speed": speed_table},
)
