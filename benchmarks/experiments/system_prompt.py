"""How many answers change when one word of the system prompt is edited."""

from benchmarks import training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.limits import limits_cell
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

COMPARISON = Comparison(Run("smollm2", "intents", 800, 1, 3e-4), n_tests=300)
# It replaces the first word of "Extract the intent and slots as JSON.", and leaves the meaning.
NEW_WORD = "Give"
# The adapted model may change this many times as many answers as the control, and this share of all of them besides.
MAX_RATIO = 2
MAX_EXTRA_SHARE = 0.01


def with_a_word_edited(example):
    system, *others = example["prompt"]
    _, rest = system["content"].split(" ", 1)
    return example | {"prompt": [system | {"content": f"{NEW_WORD} {rest}"}, *others]}


def measure(folders):
    examples = COMPARISON.examples(folders)
    edited = [with_a_word_edited(example) for example in examples]

    def n_changed(trained):
        before = COMPARISON.answers(trained, examples)
        after = COMPARISON.answers(trained, edited)
        return sum(old.text != new.text for old, new in zip(before, after, strict=True))

    control, adapted = training.trained_pair(COMPARISON.run, folders)
    return {"answers": len(examples), "control": n_changed(control), "adapted": n_changed(adapted)}


def system_prompt_table(results):
    table = Table(["Model, task, examples × epochs", "Tests", "Answers that change", "Allowed", "Limit"])
    for result in stored(results, [COMPARISON.name]):
        counts = result.values
        allowed = int(MAX_RATIO * counts["control"] + MAX_EXTRA_SHARE * counts["answers"])
        limit = limits_cell({"changed answers": counts["adapted"] <= allowed})
        changed = f"{counts['control']} → {counts['adapted']}"
        table.add([result], COMPARISON.run.title, counts["answers"], changed, allowed, limit)
    return table


EXPERIMENT = Experiment(
    name="system_prompt",
    purpose=__doc__,
    jobs=[Job(COMPARISON.name, measure)],
    tables={"system_prompt": system_prompt_table},
)
