"""Run the benchmarks and print their tables. benchmarks/README.md has examples."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import page
from benchmarks.comparison import Comparison
from benchmarks.experiment import BenchmarkError, Folders
from benchmarks.experiments import EXPERIMENTS
from benchmarks.models import MODELS
from benchmarks.pairs import print_pairs
from benchmarks.results import RESULTS, current_code, load_results
from benchmarks.running import chosen_jobs, run_jobs
from benchmarks.runs import Run
from benchmarks.sources import download, linux
from benchmarks.splits import SPLITS
from benchmarks.trials import parse_options, trials


def list_command(arguments):
    """List the experiments, or the jobs of one and the state of each."""
    if not arguments.name:
        for experiment in EXPERIMENTS.values():
            print(f"{experiment.name:18}{experiment.purpose.splitlines()[0]}")
        return
    experiment = EXPERIMENTS[arguments.name]
    results = load_results(_results_folder(experiment, arguments))
    for job in experiment.jobs:
        if job.name not in results:
            state = "not run"
        else:
            state = "done" if results[job.name].is_current else "other code"
        print(f"{state:12}{job.name}" + (f"  (needs {job.needs})" if job.needs else ""))


def run_command(arguments):
    """Run the jobs of an experiment that this code has not measured, and print its tables."""
    _run(EXPERIMENTS[arguments.name], arguments.patterns, arguments)


def table_command(arguments):
    """Print an experiment's tables from the stored results."""
    _print_tables(EXPERIMENTS.get(arguments.name) or trials(), arguments)


def try_command(arguments):
    """Train any run, and compare it with its control on held-out training examples."""
    run = Run(
        arguments.model,
        arguments.task,
        arguments.examples,
        arguments.epochs,
        arguments.rate,
        seed=arguments.seed,
        lora=arguments.lora,
        options=parse_options(arguments.option),
        from_control=arguments.from_control,
        trainer_options=parse_options(arguments.trainer_option),
    )
    comparison = Comparison(run, arguments.split, arguments.tests, arguments.temperature)
    _run(trials([comparison.job]), [], arguments)


def pairs_command(arguments):
    """Print the control's and the adapted model's answers to the same prompts."""
    print_pairs(_folders(arguments), arguments.pattern, arguments.n)


def docs_command(arguments):
    """Put the tables into docs/benchmarks.md."""
    text = page.with_tables(page.PAGE.read_text(encoding="utf-8"), arguments.results)
    page.PAGE.write_text(text, encoding="utf-8")


def corpora_command(arguments):
    """Make the corpora from their public sources."""
    unknown = set(arguments.names) - set(download.CORPORA)
    if unknown:
        raise BenchmarkError(f"There is no corpus {min(unknown)!r}. The corpora are: {', '.join(download.CORPORA)}.")
    download.make_corpora(arguments.downloads, arguments.corpora, arguments.names)


def linux_command(arguments):
    """Make the large corpora that `speed` uses from an archive of the Linux source."""
    linux.make_corpora(arguments.archive, arguments.corpora)


def _folders(arguments):
    return Folders(arguments.corpora, arguments.tokenizers, arguments.models)


def _results_folder(experiment, arguments):
    is_published = experiment.name in EXPERIMENTS
    return (arguments.results if is_published else arguments.models) / experiment.name


def _run(experiment, patterns, arguments):
    # Now, and not after hours in which someone may edit the files that this process has imported.
    print(f"The code is {current_code()}.", file=sys.stderr)
    jobs = chosen_jobs(experiment, patterns)
    failed = run_jobs(jobs, _folders(arguments), _results_folder(experiment, arguments), arguments.again)
    _print_tables(experiment, arguments)
    if failed:
        raise BenchmarkError(f"These failed: {', '.join(failed)}")


def _print_tables(experiment, arguments):
    results = load_results(_results_folder(experiment, arguments))
    for make_table in experiment.tables.values():
        table = make_table(results)
        print(f"{table.markdown()}\n\n{table.footnote()}".strip(), end="\n\n")


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True)

    folders = argparse.ArgumentParser(add_help=False)
    for name in ("corpora", "tokenizers", "models"):
        variable = f"VOCABX_{name.upper()}"
        default = os.environ.get(variable, f"out/{name}")
        folders.add_argument(f"--{name}", type=Path, default=default, help=f"default: ${variable}, or out/{name}")
    folders.add_argument("--results", type=Path, default=RESULTS, help="default: benchmarks/results")

    def add_command(function):
        name = function.__name__.removesuffix("_command")
        command = commands.add_parser(name, parents=[folders], help=function.__doc__, description=function.__doc__)
        command.set_defaults(function=function)
        return command

    again = {"action": "store_true", "help": "measure even what this code has measured; trained models are kept"}

    command = add_command(list_command)
    command.add_argument("name", nargs="?", choices=EXPERIMENTS)

    command = add_command(run_command)
    command.add_argument("name", choices=EXPERIMENTS)
    command.add_argument("patterns", nargs="*", help="jobs to run, such as 'pythia-*'; default: all")
    command.add_argument("--again", **again)

    command = add_command(table_command)
    command.add_argument("name", choices=[*EXPERIMENTS, "trials"])

    command = add_command(try_command)
    command.add_argument("model", choices=MODELS)
    command.add_argument("task", help="a corpus of chats")
    command.add_argument("examples", type=int)
    command.add_argument("epochs", type=int)
    command.add_argument("rate", type=float)
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--lora", action="store_true")
    command.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="for the callback")
    command.add_argument("--from-control", action="store_true", help="convert the trained control, with teacher=")
    command.add_argument("--trainer-option", action="append", default=[], metavar="NAME=VALUE", help="for SFTConfig")
    command.add_argument("--split", choices=SPLITS, default="validation")
    command.add_argument("--tests", type=int, help="only so many examples of the split")
    command.add_argument("--temperature", type=float, default=0)
    command.add_argument("--again", **again)

    command = add_command(pairs_command)
    command.add_argument("pattern", help="jobs that have been run, such as 'pythia-replies-*-test'")
    command.add_argument("-n", type=int, default=50, help="pairs for each job; default: 50")

    add_command(docs_command)

    command = add_command(corpora_command)
    command.add_argument("names", nargs="*", help="default: all")
    command.add_argument("--downloads", type=Path, default="out/downloads", help="default: out/downloads")

    command = add_command(linux_command)
    command.add_argument("archive", type=Path, help="such as linux-source-6.12.tar.xz")
    return parser


def main(words=None):
    arguments = _parser().parse_args(words)
    try:
        arguments.function(arguments)
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
