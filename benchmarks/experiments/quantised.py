"""What an adapted model and its control each lose when llm-compressor takes their weights to 4 bits."""

from benchmarks import training
from benchmarks.experiment import Experiment, Job
from benchmarks.experiments.retraining import COMPARISON, old_and_new_examples, retrained
from benchmarks.limits import is_within, limits_cell
from benchmarks.programs import VOCABX, run_program
from benchmarks.tables import Table, stored

# SmolLM2-135M's rows hold 576 weights, which the usual groups of 128 do not divide.
GROUP_SIZE = 64
N_CALIBRATION_EXAMPLES = 128
# In points, beyond what the control loses.
MAX_EXTRA_LOSS = 2


def in_four_bits(model, examples):
    """By GPTQ, with the head left as it is."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = model.folder.with_name(f"{model.folder.name}.w4a16")
    if not (folder / "tokenizer.json").exists():
        weights = AutoModelForCausalLM.from_pretrained(model.folder, dtype="float32")
        tokenizer = AutoTokenizer.from_pretrained(model.folder)
        chats = [example["prompt"] + example["completion"] for example in examples[:N_CALIBRATION_EXAMPLES]]
        data = Dataset.from_list([dict(tokenizer.apply_chat_template(chat)) for chat in chats])
        scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}}
        recipe = GPTQModifier(config_groups={"layers": scheme}, ignore=["lm_head"])
        oneshot(model=weights, processor=tokenizer, recipe=recipe, dataset=data, batch_size=training.BATCH_SIZE)
        weights.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return model._replace(folder=folder)


def measure(folders):
    examples = COMPARISON.examples(folders)
    _, calibration = old_and_new_examples(folders)
    values = {}
    for side, run in (("control", COMPARISON.run.control), ("adapted", COMPARISON.run)):
        whole = retrained(run, folders)
        quantised = in_four_bits(whole, calibration)
        if not run.is_control:
            run_program(VOCABX, "repair", quantised.folder, "--from", whole.folder)
        values[side] = [
            COMPARISON.summary(folders, examples, COMPARISON.answers(model, examples))["scores"]["exact match"]
            for model in (whole, quantised)
        ]
    return {"answers": len(examples), **values}


def quantised_table(results):
    table = Table(["Model, task", "Tests", "Control, in 32 and 4 bits", "Adapted, in 32 and 4 bits", "Limit"])
    for result in stored(results, [COMPARISON.name]):
        control, adapted = result.values["control"], result.values["adapted"]
        extra_loss = (adapted[0] - adapted[1]) - (control[0] - control[1])
        limit = limits_cell({"exact match": is_within(extra_loss, high=MAX_EXTRA_LOSS)})
        cells = ["{:.1f} and {:.1f}".format(*scores) for scores in (control, adapted)]
        table.add([result], "SmolLM2-135M, `intents`, retrained", result.values["answers"], *cells, limit)
    return table


EXPERIMENT = Experiment(
    name="quantised",
    purpose=__doc__,
    jobs=[Job(COMPARISON.name, measure, needs="llmcompressor")],
    tables={"quantised": quantised_table},
)
