"""A model that never saw two of the intents is trained again, on new examples that have them."""

from benchmarks import models, splits, tasks, training
from benchmarks.comparison import Comparison
from benchmarks.experiment import Experiment, Job
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.limits import is_within, limits_cell
from benchmarks.results import current_code, digest
from benchmarks.runs import Run
from benchmarks.tables import Table, stored

COMPARISON = Comparison(Run("smollm2", "intents", 800, 1, 3e-4))
LATER_INTENTS = ("RateBook", "SearchScreeningEvent")
# In points: below the retrained control's exact match, and below the saving of a vocabulary that is learnt afresh.
MAX_SCORE_DROP = 3
MAX_SAVING_DROP = 5


def old_and_new_examples(folders):
    examples = splits.training_examples(folders, COMPARISON.run.task)[: 2 * COMPARISON.run.n_examples]
    half = len(examples) // 2
    old = [each for each in examples[:half] if not any(name in tasks.reference(each) for name in LATER_INTENTS)]
    return old, examples[half:]


def first_model(run, folders):
    """Any release may have made it, as with a user's."""
    old, _ = old_and_new_examples(folders)
    return training.trained_on(run, old, folders.models / f"{run.name}.first.{digest(old)}")


def retrained(run, folders):
    _, new = old_and_new_examples(folders)
    code = "" if run.is_control else f".{current_code()}"
    folder = folders.models / f"{run.name}.retrained.{digest(new)}{code}"
    return training.trained_on(run, new, folder, start=first_model(run, folders).folder)


def savings_on_references(folders, examples, tokenizers):
    """The percent of the references' tokens that each tokenizer saves, and that one learnt afresh does."""
    from vocabx_hf import VocabXTokenizerTrainer

    _, new = old_and_new_examples(folders)
    base = models.base_tokenizer(COMPARISON.run.model, COMPARISON.run.task)
    tokenizers = tokenizers | {"fresh": VocabXTokenizerTrainer(base).train_from_iterator(new)}

    def n_tokens(tokenizer):
        # The 1 is the token that stops an answer.
        return sum(len(tokenizer.tokenize(tasks.reference(example))) + 1 for example in examples)

    return {name: 100 * (1 - n_tokens(tokenizer) / n_tokens(base)) for name, tokenizer in tokenizers.items()}


def measure(folders):
    from transformers import AutoTokenizer

    examples = COMPARISON.examples(folders)
    control = retrained(COMPARISON.run.control, folders)
    adapted = retrained(COMPARISON.run, folders)
    versions = {"first": first_model(COMPARISON.run, folders), "grown": adapted}
    tokenizers = {name: AutoTokenizer.from_pretrained(model.folder) for name, model in versions.items()}
    return {
        "control": COMPARISON.summary(folders, examples, COMPARISON.answers(control, examples)),
        "adapted": COMPARISON.summary(folders, examples, COMPARISON.answers(adapted, examples)),
        "savings": savings_on_references(folders, examples, tokenizers),
    }


def retraining_table(results):
    vocabularies = ["Saved by the old vocabulary", "By the grown one", "By a fresh one"]
    table = Table(["Model, task, examples × epochs", *SCORE_HEADER, *vocabularies, "Limits"])
    for result in stored(results, [COMPARISON.name]):
        figures = Figures([result])
        savings = result.values["savings"]
        limits = {
            "exact match": is_within(figures.difference("exact match"), low=-MAX_SCORE_DROP),
            "saving": is_within(savings["grown"] - savings["fresh"], low=-MAX_SAVING_DROP),
        }
        cells = [f"{savings[name]:.1f}%" for name in ("first", "grown", "fresh")]
        table.add([result], COMPARISON.run.title, *figures.score_cells(), *cells, limits_cell(limits))
    return table


EXPERIMENT = Experiment(
    name="retraining",
    purpose=__doc__,
    jobs=[Job(COMPARISON.name, measure)],
    tables={"retraining": retraining_table},
)
