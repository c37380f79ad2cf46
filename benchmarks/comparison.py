"""The job that most experiments are made of: train a run and its control, and measure the answers of both."""

from dataclasses import dataclass, replace

from benchmarks import models, splits, training
from benchmarks.answering import answers_of
from benchmarks.departures import departures
from benchmarks.experiment import Job
from benchmarks.measures import summarize
from benchmarks.pairs import save_pairs
from benchmarks.runs import Run


@dataclass(frozen=True)
class Comparison:
    run: Run
    split: str = "test"
    n_tests: int | None = None
    """The first examples of the split. None is all of them."""
    temperature: float = 0
    control_epochs: int | None = None
    """For a control that trains longer than the run."""

    @property
    def name(self):
        parts = [self.run.name, f"{self.split}{self.n_tests or ''}"]
        if self.temperature:
            parts.append(f"t{self.temperature:g}")
        if self.control_epochs:
            parts.append(f"control_x{self.control_epochs}")
        return "-".join(parts)

    @property
    def job(self):
        return Job(self.name, self.measure)

    def examples(self, folders):
        n_trained = len(training.examples_of(self.run, folders))
        return splits.held_out_examples(folders, self.run.task, self.split, n_trained)[: self.n_tests]

    def measure(self, folders):
        examples = self.examples(folders)
        control, adapted = training.trained_pair(self.run, folders)
        if self.control_epochs:
            control = training.trained_control(replace(self.run.control, epochs=self.control_epochs), folders)
        control_answers = self.answers(control, examples)
        adapted_answers = self.answers(adapted, examples)
        save_pairs(folders, self.name, examples, control_answers, adapted_answers)
        dtype = models.compute_dtype(self.run.model)
        result = {
            "device": models.device(),
            "dtype": dtype,
            "control": _times(control) | self.summary(folders, examples, control_answers),
            "adapted": _times(adapted) | self.summary(folders, examples, adapted_answers),
        }
        # A sample takes unlikely turns by design, and a longer control is not the model that wrote the own answers.
        if not (self.temperature or self.control_epochs):
            result["control"]["departures"] = 0
            result["adapted"]["departures"] = departures(
                control.folder, examples, control_answers, adapted_answers, dtype
            )
        return result

    def answers(self, trained, examples, prefills=None):
        dtype = models.compute_dtype(self.run.model)
        return answers_of(trained.folder, examples, dtype, self.temperature, prefills)

    def summary(self, folders, examples, answers):
        tokenizer = models.base_tokenizer(self.run.model, self.run.task)
        return summarize(self.run.task, examples, answers, tokenizer, training.examples_of(self.run, folders))


def _times(trained):
    return {"seconds": trained.seconds, "was_resumed": trained.was_resumed}
