"""Run an experiment's jobs, and store each result as it comes."""

import sys
import traceback
from fnmatch import fnmatch

from benchmarks.experiment import BenchmarkError
from benchmarks.programs import is_installed
from benchmarks.results import load_results, save_result


def chosen_jobs(experiment, patterns):
    """Those that match, in the order of the patterns. Without a pattern, all."""
    jobs = {}
    for pattern in patterns or ["*"]:
        matching = {job.name: job for job in experiment.jobs if fnmatch(job.name, pattern)}
        if not matching:
            raise BenchmarkError(f"No job matches {pattern!r}. See `python -m benchmarks list {experiment.name}`.")
        jobs |= matching
    return list(jobs.values())


def run_jobs(jobs, folders, results_folder, again=False):
    """Run each job that this code has not measured, and return the names of those that failed."""
    failed = []
    for job in jobs:
        result = load_results(results_folder).get(job.name)
        if result and result.is_current and not again:
            continue
        if job.needs and not is_installed(job.needs):
            print(f"Skipping {job.name}, which needs {job.needs}.", file=sys.stderr)
            continue
        print(f"Running {job.name}", file=sys.stderr, flush=True)
        try:
            save_result(results_folder, job.name, job.measure(folders))
        except BenchmarkError as error:
            print(error, file=sys.stderr)
            failed.append(job.name)
        except Exception:  # Hours of other jobs may be waiting.
            traceback.print_exc()
            failed.append(job.name)
    return failed
