"""Convert trained controls with `vocabx distill`, and compare each student with its teacher on the test split.

    python benchmarks/distillation.py [CORPORA MODELS [PATTERN ...]]    run what is missing, then print the tables

The arguments are those of accuracy.py.
"""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import tasks
from common import print_table
from runs import Run, comparison, finish_chosen, store, stored


@dataclass(frozen=True)
class Conversion:
    control: Run
    """The teacher is this run at its best."""
    n_examples: int
    answers: str = "given"
    """`given` or `withheld`."""
    flags: tuple[str, ...] = ()

    @property
    def name(self):
        parts = self.control.name, "distilled", self.n_examples, self.answers, *self.flags
        return "-".join(str(part).lstrip("-") for part in parts)

    @property
    def teacher(self):
        return self.control.at_its_best()

    def result(self, split):
        return stored(f"{self.name}.{split}")

    def finish(self, corpora, models, split):
        if self.result(split):
            return
        teacher = self.control.at_its_best(corpora, models)
        teacher.finish(corpora, models, split)
        folder, task = Path(models, self.name), teacher.task
        if not (folder / "vocabx_report.json").exists():
            self._convert(
                tasks.examples(corpora, task, "train")[: self.n_examples], teacher.trained(corpora, models), folder
            )
        store(f"{self.name}.{split}", teacher.score(tasks.examples(corpora, task, split), folder))

    def _convert(self, examples, teacher, folder):
        from vocabx_hf.cli import app

        prompts = [{"prompt": example["prompt"]} for example in examples]
        lines = {"given": examples, "withheld": prompts}[self.answers]
        data, unused = folder.with_name(f"{self.name}.jsonl"), folder.with_name(f"{self.name}.eval.jsonl")
        data.write_text("".join(json.dumps(line) + "\n" for line in lines))
        # The command's own verdict is not used here, so no example is given up for it.
        unused.write_text(json.dumps({**examples[0], "prompt": [{"role": "user", "content": "Hello"}]}))
        limit = {"replies": 96, "intents": 160}.get(self.control.task, 512)
        command = ["distill", "--model", teacher, "--data", data, "--eval-data", unused, "--max-new-tokens", limit]
        with ExitStack() as stack, suppress(SystemExit):
            _load_for_speed(stack, self.control.precision == "mixed")
            app([*map(str, [*command, "-o", folder, *self.flags])])


def _load_for_speed(stack, mixed):
    """The command's models skip padding, and with `mixed` use the precision of precision.py."""
    from precision import use_bfloat16
    from unpadded import skip_padding

    from vocabx_hf.model.loading import load_model as stock
    from vocabx_hf.training import adapt  # noqa: F401

    for place, frozen in (("vocabx_hf.model.loading", True), ("vocabx_hf.training.recipes.adapt", False)):

        def load(*given, frozen=frozen, **named):
            skip_padding(model := stock(*given, **named))
            return use_bfloat16(model, frozen) if mixed else model

        stack.enter_context(mock.patch(f"{place}.load_model", load))
    if mixed:
        stack.enter_context(mock.patch("vocabx_hf.training.recipes.finetune.has_fast_bfloat16", bool))


REPLIES = Run("pythia", "replies", 2400, 4, 3e-5, control=True)
SETTINGS = {
    "`replies`, 2,400 examples": Conversion(REPLIES, 2400),
    "`replies`, 11,916 prompts alone": Conversion(REPLIES, 11916, "withheld", ("--epochs", "1")),
    "`intents`, 1,600 prompts alone": Conversion(
        Run("pythia", "intents", 1600, 3, 3e-5, control=True), 1600, "withheld"
    ),
    "SmolLM2-135M, `replies`, 2,400 examples": Conversion(Run("smollm2", "replies", 2400, 1, 3e-4, control=True), 2400),
}
# Scored on the references, beside the callback's default with the control's data and first epochs.
TOO_HARD = {
    "`math`, 800 examples": Conversion(Run("pythia", "math", 800, 2, 3e-5, control=True), 800),
    "`verdicts`, 400 examples": Conversion(Run("pythia", "verdicts", 400, 2, 3e-5, control=True), 400),
}


def rows():
    for name, conversion in SETTINGS.items():
        if student := conversion.result("test"):
            yield from ((name, *cells) for cells in comparison([(conversion.teacher.result("test"), student)]))


def default_of(conversion):
    return replace(conversion.control, control=False)


def likelihood_rows():
    for name, conversion in TOO_HARD.items():
        if all(results := (default_of(conversion).result("test"), conversion.result("test"))):
            teacher = conversion.teacher.result("test")
            savings = (1 - each["reference_tokens"] / teacher["reference_tokens"] for each in results)
            yield (
                name,
                *(f"{each['bits_per_byte']:.3f}" for each in (teacher, *results)),
                *map("{:.1%}".format, savings),
            )


if __name__ == "__main__":
    finish_chosen(
        [(run, "test") for run in (*SETTINGS.values(), *TOO_HARD.values(), *map(default_of, TOO_HARD.values()))]
    )
    print_table(["Data", "Measure", "Teacher", "Student", "Difference, 95% interval", "Fewer tokens"], rows())
    print_table(
        ["Data", "Teacher", "Default", "Student", "Default, fewer tokens", "Student, fewer tokens"], likelihood_rows()
    )
