"""The benchmark harness: its measures, its tables, and each experiment on toy data."""

import gzip
import json
import shutil
from dataclasses import replace

import pytest
import torch
import toys
import transformers
from trainers import config, sft
from transformers import TrainerCallback
from trl import SFTTrainer

from benchmarks import measures, models, page, splits, tasks, training
from benchmarks.__main__ import main
from benchmarks.analysis import analyze
from benchmarks.departures import MIN_GAP, departures, widest_gaps
from benchmarks.experiment import BenchmarkError, Folders, Job
from benchmarks.experiments import EXPERIMENTS, accuracy, head, images, runtimes, speed
from benchmarks.figures import Figures
from benchmarks.limits import check_limits
from benchmarks.measures import Answer
from benchmarks.results import RESULTS, Result, current_code, load_results, read_json, write_json
from benchmarks.running import run_jobs
from benchmarks.runs import Run
from benchmarks.trials import parse_options
from benchmarks.unpadded import UnpaddedTrainer

ROWS = toys.tickets(4)
N_TOY_EXAMPLES = 16
N_TOY_TESTS = 4
TOY_RUN = Run("smollm2", "intents", 1600, 1, 3e-4)


def call(i):
    function = {"name": "FindBus", "arguments": {"city": f"Town {i}"}}
    definition = {"name": "FindBus", "parameters": {"properties": {"city": {"type": "string"}}}}
    return {
        "prompt": [{"role": "system", "content": "Help."}, {"role": "user", "content": f"A bus to Town {i}."}],
        "completion": [{"role": "assistant", "content": "", "tool_calls": [{"function": function}]}],
        "tools": [{"type": "function", "function": definition}],
    }


TOY_CORPORA = {
    "contracts": lambda i: {"text": toys.prose()[i]},
    "intents": lambda i: toys.chat(f"Play song {i}", json.dumps({"intent": "ab"[i % 2], "song": str(i)})),
    "replies": lambda i: toys.chat(f"Banks\noffer balance {i}", f"The balance is {i}.", system=None),
    "stress_causes": lambda i: toys.chat(f"Exam {i}", json.dumps({"cause": "school", "reasoning": f"It is exam {i}."})),
    "tool_calls": call,
}


@pytest.fixture(scope="module")
def toy_folders(tmp_path_factory, base_folder):
    """The tests share the models, as the experiments do."""
    root = tmp_path_factory.mktemp("benchmarks")
    folders = Folders(root / "corpora", root / "tokenizers", root / "models")
    shutil.copytree(base_folder, folders.tokenizers / "qwen3")
    for name, make in TOY_CORPORA.items():
        (folders.corpora / name).mkdir(parents=True)
        rows = [make(i) for i in range(N_TOY_EXAMPLES + 2 * N_TOY_TESTS)]
        for split, part in (("train", rows[N_TOY_TESTS:]), ("test", rows[:N_TOY_TESTS])):
            lines = "".join(json.dumps(row) + "\n" for row in part)
            (folders.corpora / name / f"{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return folders


@pytest.fixture
def folders(toy_folders, base_folder, monkeypatch):
    """Toy corpora, and a toy in place of each model."""
    for name, model in models.MODELS.items():
        monkeypatch.setitem(models.MODELS, name, model._replace(location=str(base_folder)))
    monkeypatch.setattr(splits, "N_VALIDATION_EXAMPLES", N_TOY_TESTS)
    monkeypatch.setattr(splits, "N_TUNING_EXAMPLES", N_TOY_TESTS)
    return toy_folders


@pytest.fixture
def harness(folders, tmp_path, capsys):
    """Run a command, and return what it prints. Its results go into `tmp_path`."""

    def run(*words):
        capsys.readouterr()
        flags = [f"--{name}={path}" for name, path in vars(folders).items()]
        main([*map(str, words), *flags, f"--results={tmp_path}"])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("rows", [toys.completions(ROWS), [{"text": text} for text in toys.texts(ROWS)]])
def test_the_unpadded_trainer_has_the_stock_ones_loss_and_gradients(rows, tmp_path):
    tokenizer, found = toys.tokenizer(), []
    for make in (SFTTrainer, UnpaddedTrainer):
        trainer = sft(model := toys.model(tokenizer), tokenizer, rows, config(tmp_path), make)
        loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
        found.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("It is a pub that serves cheap pub that serves cheap food.", True),
        ("The post is short. the post is short!", True),
        ("A pub that serves food, and a bar that serves food.", False),
        ("", False),
    ],
)
def test_a_repeat_is_four_words_said_twice(text, repeats):
    assert measures.repeats_a_phrase(text) == repeats


@pytest.mark.parametrize(
    ("text", "invented"),
    [
        ("Sure. Luigi's in Rome costs $1200.00, I think.", set()),
        ("It serves Thai food for 12.", {"thai", 12}),
        ('{"city": "Paris"}', {"paris"}),
        ('He said "no." Then he left.\nWell', set()),
    ],
)
def test_an_invented_value_is_a_name_or_number_that_the_source_lacks(text, invented):
    assert measures.invented_values(text, "luigi's rome 1,200") == invented


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("5 - 4 = 1. The answer is $29,498.", 29498),
        ("The answer is -0.7 of 1 inch.", -0.7),
        ("2 + 3 = 5", 5),
        ("", None),
    ],
)
def test_the_final_number_is_the_one_that_the_answer_names(text, number):
    assert tasks.final_number(text) == number


def test_a_summary_counts_runaways_apart_from_lengths():
    example = toys.completions([toys.chat("2 and 3", "The answer is 5.")])[0]
    answers = [Answer("The answer is 5.", 2, True), Answer("The answer is 6.", 4, True)]
    answers += [Answer("The answer is 5. " * 9, 90, False)] * 2
    summary = measures.summarize("word_problems", [example] * 4, answers, toys.tokenizer())
    assert summary["by_example"]["final number"] == "100 0 0 0"
    assert [summary[name] for name in ("repeats", "invented", "runaways", "tokens", "variety")] == [50, 25, 50, 3, 75]
    assert summary["length"] == len(toys.tokenizer().tokenize("The answer is 5.")) + 1


def test_an_answer_is_malformed_if_it_stops_without_being_json_with_its_references_keys():
    grade = '{"cause": "work", "reasoning": "It says \\"work\\"."}'
    example = toys.completions([toys.chat("Post", grade)])[0]
    texts = [grade, grade.replace("work", "school"), grade.replace("\\", ""), '{"cause": "work is named."}']
    answers = [*(Answer(text, 9, True) for text in texts), Answer(grade[:20], 90, False)]
    assert measures.summarize("stress_causes", [example] * 5, answers, toys.tokenizer())["malformed"] == 50


def test_an_answer_departs_if_the_control_would_hardly_have_written_it(folders, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.MODELS["smollm2"].location)
    model.get_decoder().norm.weight.data *= 1_000  # Now it is sure of every token.
    model.save_pretrained(tmp_path)
    tokenizer = models.base_tokenizer("smollm2", "replies")
    tokenizer.save_pretrained(tmp_path)
    examples = splits.training_examples(folders, "replies")[:2]
    prompt = tokenizer.encode(models.prompt_text(tokenizer, examples[0]), add_special_tokens=False)
    favourite = Answer(tokenizer.decode(model(torch.tensor([prompt])).logits[0, -1].argmax()), 1, False)
    garbled = Answer("The bus leaves at 3 people.", 8, True)

    gaps = widest_gaps(tmp_path, examples, [favourite, garbled], "float32")
    assert gaps[0] == 0 and gaps[1] > MIN_GAP
    assert departures(tmp_path, examples, [favourite, favourite], [favourite, garbled], "float32") == 50


def test_a_call_is_right_only_under_the_name_that_the_definition_gives(folders):
    usual = splits.held_out_examples(folders, "tool_calls", "validation", N_TOY_EXAMPLES)[-1]
    renamed = splits.held_out_examples(folders, "tool_calls", "renamed", N_TOY_EXAMPLES)[0]
    answer = Answer(tasks.reference(usual), 9, True)
    assert "town" in renamed["tools"][0]["function"]["parameters"]["properties"]
    assert tasks.correctness("tool_calls", usual, answer, set()) == {"right calls": True, "unseen tools": True}
    assert tasks.correctness("tool_calls", renamed, answer, {"FindBus"}) == {"right calls": False}


def test_a_run_is_not_tuned_on_examples_that_it_trained_on(folders):
    with pytest.raises(BenchmarkError, match="Use the validation split"):
        splits.held_out_examples(folders, "intents", "tuning", N_TOY_EXAMPLES + 1)


def figures_with(n_tests=500, chrf=50, **changes):
    """Of a control, and of a model that differs from it in `changes`."""
    control = {"repeats": 5, "invented": 1, "length": 100, "variety": 40, "runaways": 0, "tokens": 100, "seconds": 10}
    control |= {"scores": {"chrF": 50}, "by_example": {"chrF": "50 " * n_tests}}
    adapted = control | {"scores": {"chrF": chrf}, "tokens": 30} | changes
    return Figures([Result({"control": control, "adapted": adapted}, current_code())])


@pytest.mark.parametrize(
    ("limit", "inside", "outside"),
    [
        ("chrF", {"chrf": 48.5}, {"chrf": 48.4}),
        ("chrF", {"chrf": 47, "n_tests": 499}, {"chrf": 46.9, "n_tests": 499}),
        ("repeats", {"repeats": 7}, {"repeats": 7.1}),
        ("invented", {"invented": 3}, {"invented": 3.1}),
        ("length", {"length": 107}, {"length": 108}),
        ("length", {"length": 93}, {"length": 92}),
        ("variety", {"variety": 28}, {"variety": 27}),
        ("runaways", {"runaways": 0.5}, {"runaways": 0.6}),
        ("time", {"seconds": 23}, {"seconds": 24}),
        ("saving", {"tokens": 40}, {"tokens": 41}),
    ],
)
def test_each_limit_is_missed_just_past_its_figure(limit, inside, outside):
    assert all(check_limits(figures_with(**inside), min_saving=60).values())
    checks = check_limits(figures_with(**outside), min_saving=60)
    assert [name for name, holds in checks.items() if not holds] == [limit]


def test_padding_does_not_raise_the_saving():
    assert figures_with(length=200).saving == figures_with().saving == 70


def save_toy_smolvlm(folder):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    sizes = {"size": {"longest_edge": 28}, "max_image_size": {"longest_edge": 28}}
    image_processor = transformers.Idefics3ImageProcessor(**sizes)
    tokenizer = toys.tokenizer(template=template)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=1, chat_template=template)
    processor.save_pretrained(folder)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    both = transformers.Idefics3Config(
        text_config=toys.settings(tokenizer, model_type="llama"),
        vision_config={**vision, "image_size": 28, "patch_size": 14},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    transformers.AutoModelForImageTextToText.from_config(both).save_pretrained(folder)
    return str(folder)


def shrink(name, monkeypatch, tmp_path):
    """For the experiments whose size is not that of the corpora."""
    if name == "images":
        monkeypatch.setattr(images, "MODEL", save_toy_smolvlm(tmp_path / "smolvlm"))
        monkeypatch.setattr(images, "SPLITS", {"train": (N_TOY_EXAMPLES, 0), "test": (N_TOY_TESTS, 1)})
        monkeypatch.setattr(images, "MAX_NEW_TOKENS", 8)
    elif name == "head":
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8}
        monkeypatch.setitem(head.WORKLOADS, models.device(), head.Workload("A toy", shape, (2,), 4, 4))
    elif name == "speed":
        monkeypatch.setitem(speed.N_REPEATS, "contracts", 1)


@pytest.mark.parametrize("name", [name for name, experiment in EXPERIMENTS.items() if not experiment.jobs[0].needs])
def test_an_experiment_runs_on_toy_data(name, harness, monkeypatch, tmp_path):
    shrink(name, monkeypatch, tmp_path)
    job = EXPERIMENTS[name].jobs[0]
    assert harness("table", name).count("Not measured") == len(EXPERIMENTS[name].tables)
    harness("run", name, job.name)
    printed = harness("table", name)
    assert printed.count("| --- |") == len(EXPERIMENTS[name].tables) and "†" not in printed
    assert harness("list", name).split()[:2] == ["done", job.name]


@pytest.mark.parametrize("cut", [runtimes.with_a_word_cut, runtimes.with_a_macro_cut])
def test_a_prefill_gives_away_no_decision(cut, folders, monkeypatch):
    monkeypatch.setattr(runtimes, "answers_of", lambda *_, prefills: prefills)
    examples = splits.training_examples(folders, "intents")
    prefills = cut("intents", training.trained(TOY_RUN, folders).folder, examples)
    assert len(prefills) == len(examples)
    assert all(prefill and '{"intent": "'.startswith(prefill) for prefill in prefills)


def test_the_pages_tables_are_those_of_the_stored_results():
    text = page.PAGE.read_text(encoding="utf-8")
    assert text == page.with_tables(text, RESULTS), "Run `python -m benchmarks docs`."
    assert len(text.splitlines()) <= 200


@pytest.mark.parametrize("row", accuracy.ROWS, ids=lambda row: row.run.name)
def test_the_range_that_analyze_gave_holds_the_trained_saving(row):
    results = load_results(RESULTS / "accuracy")
    least, most = row.expected_saving(results)
    assert least <= Figures(row.results(results)).saving <= most


def test_analyze_gives_a_range_for_a_runs_examples(folders):
    expected = analyze(TOY_RUN, folders)
    assert 0 < expected["least"] < expected["most"] <= 100


def test_the_page_shows_every_stored_result():
    shown = {match["name"] for match in page.MARKED_TABLE.finditer(page.PAGE.read_text(encoding="utf-8"))}
    for path in RESULTS.rglob("*.json"):
        experiment = EXPERIMENTS[path.parent.name]
        assert path.stem in [job.name for job in experiment.jobs], f"No job makes {path}."
        assert shown.issuperset(experiment.tables), f"The page has no table for {path}."


def test_the_docs_command_replaces_the_marked_tables_and_nothing_else(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    page.PAGE.write_text("| Mine |\n\n<!-- table: compression -->\n| Old |\n| 1 |\n\nAfter.\n")
    write_json(tmp_path / "compression" / "sql-all.json", {"code": current_code(), "values": {"before": 4, "after": 1}})
    harness("docs")
    table = harness("table", "compression")
    assert "| 75.0 |" in table
    assert page.PAGE.read_text(encoding="utf-8") == f"| Mine |\n\n<!-- table: compression -->\n{table}After.\n"


def test_a_result_of_other_code_is_marked_and_measured_again(harness, tmp_path):
    path = tmp_path / "compression" / "contracts-100.json"
    write_json(path, {"code": "0123abc", "values": {"before": 1000, "after": 1}})
    assert "| `contracts` † | 99.9 |" in harness("table", "compression")
    assert "99.9" not in harness("run", "compression", "contracts-100")

    write_json(path, read_json(path) | {"values": {"before": 1000, "after": 1}})
    assert "| `contracts` | 99.9 |" in harness("run", "compression", "contracts-100")


def test_the_jobs_after_a_failed_or_skipped_one_still_run(tmp_path):
    jobs = [Job("fails", lambda _: 1 / 0), Job("skipped", dict, "no-such-program"), Job("runs", lambda _: {"n": 1})]
    assert run_jobs(jobs, None, tmp_path) == ["fails"]
    assert {name: result.values for name, result in load_results(tmp_path).items()} == {"runs": {"n": 1}}


def test_a_trial_converts_the_control_and_its_answers_can_be_read(harness, folders):
    flags = [
        "--lora",
        "--from-control",
        "--option",
        "max_macros=1",
        "--trainer-option",
        "max_steps=1",
    ]
    printed = harness("try", "smollm2", "intents", 1600, 1, 3e-4, *flags)
    name = "smollm2-intents-1600x1-0.0003-lora-from_control-max_macros=1-max_steps=1-seed0-validation"
    assert f"| {name} | {N_TOY_TESTS} | exact match" in printed
    assert harness("pairs", "*from_control*", "-n", 3).count("  adapted: ") == 3


def test_a_first_stage_can_be_converted_too(folders, tmp_path):
    run, folders = replace(TOY_RUN, options={"own_answers": True}), replace(folders, models=tmp_path)
    first_stage, _ = training.trained_pair(run, folders)
    control, converted = training.trained_pair(replace(run, from_control=True), folders)
    assert control == first_stage and control.folder.name.endswith("-control")
    assert (converted.folder / "model.safetensors").exists()


def test_options_are_python_values_or_text():
    texts = ["own_answers=False", "protect=none", "disabled_steps=loops,token_dropout", "disabled_rules=numbers"]
    expected = [False, "none", ("loops", "token_dropout"), ("numbers",)]
    assert list(parse_options(texts).values()) == expected


class LeavesAControl(TrainerCallback):
    """In place of the product's callback: it saves a control as a first stage does, and can be killed once."""

    def __init__(self):
        self.steps = []
        self.killed_at = None

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.killed_at:
            self.killed_at = None
            raise KeyboardInterrupt
        self.steps.append(state.global_step)

    def on_train_end(self, args, state, control, model, processing_class, **_):
        for folder in (args.output_dir, f"{args.output_dir}-control"):
            model.save_pretrained(folder)
            processing_class.save_pretrained(folder)


def test_a_killed_run_resumes_and_its_first_stage_is_the_control(folders, tmp_path, monkeypatch):
    callback = LeavesAControl()
    callback.killed_at = 1
    monkeypatch.setattr("vocabx_hf.VocabXCallback", lambda: callback)
    monkeypatch.setattr(training, "STEPS_BETWEEN_CHECKPOINTS", 1)
    folders = replace(folders, models=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        training.trained_pair(TOY_RUN, folders)
    control, adapted = training.trained_pair(TOY_RUN, folders)

    assert callback.steps == [0, 1]
    assert control.folder.name == f"{adapted.folder.name}-control"
    assert 0 < control.seconds <= adapted.seconds and adapted.was_resumed
    assert training.trained_control(TOY_RUN.control, folders) == control
    assert len(list(tmp_path.rglob("model.safetensors"))) == 2
