"""What an experiment is: jobs that each measure one result, and tables that show the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import Result
from benchmarks.tables import Table


class BenchmarkError(Exception):
    """A mistake that the person at the command line can mend. It is shown without a traceback."""


@dataclass(frozen=True)
class Folders:
    """Where the inputs are, and where the trained models go."""

    corpora: Path
    """A folder for each corpus, with train.jsonl.gz and test.jsonl.gz."""
    tokenizers: Path
    """A folder for each tokenizer, such as `qwen3`."""
    models: Path

    def corpus(self, name, split):
        path = self.corpora / name / f"{split}.jsonl.gz"
        if not path.exists():
            raise BenchmarkError(f"{path} is missing. Name the folder of the corpora in --corpora.")
        return path

    def tokenizer(self, name):
        path = self.tokenizers / name
        if not path.exists():
            raise BenchmarkError(f"{path} is missing. Name the folder of the tokenizers in --tokenizers.")
        return path


@dataclass(frozen=True)
class Job:
    name: str
    """Patterns match it, and the result's file is named after it."""
    measure: Callable[[Folders], dict]
    needs: str | None = None
    """An outside program, without which the job is skipped."""


@dataclass(frozen=True)
class Experiment:
    name: str
    purpose: str
    jobs: Sequence[Job]
    tables: Mapping[str, Callable[[Mapping[str, Result]], Table]]
    """By the name that a page uses. Each is given the experiment's stored results, by job."""
