"""The saving that `vocabx analyze` expects of a run, from its training examples alone."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import models, programs, training
from benchmarks.experiment import Job


def analysis_job(run):
    return Job(f"{run.name}-analyze", partial(analyze, run))


def analyze(run, folders):
    """The ends of the range, in percent."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as scratch:
        base, data = Path(scratch, "base"), Path(scratch, "train.jsonl")
        models.base_tokenizer(run.model, run.task).save_pretrained(base)
        AutoConfig.from_pretrained(models.MODELS[run.model].location).save_pretrained(base)
        data.write_text("".join(json.dumps(example) + "\n" for example in training.examples_of(run, folders)))
        finished = programs.run_program(programs.VOCABX, "analyze", "--model", base, "--data", data, "--json")
    least, most = json.loads(finished.output)["route"]["trained_saving"]
    return {"least": round(100 * least, 1), "most": round(100 * most, 1)}
