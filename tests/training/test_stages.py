"""Two stages in one `train()`: a plain fine-tune, and then the new vocabulary on its own answers."""

import json
import random
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import toys
from datasets import Dataset
from peft import LoraConfig
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, EarlyStoppingCallback
from trl import SFTTrainer

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.measure.generation import generate, generate_from_inputs, left_padded
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.tokenizer.manifest import is_adapted
from vocabx_hf.training.stages import answerer, conversion, engines, running
from vocabx_hf.training.stages.plan import second_stage_steps
from vocabx_hf.training.token_dropout.backoff import Backoff

# People word each answer in several ways. Greedy decoding gives the commonest.
WORDINGS = {
    "parser": ["The parser reads each option in turn and then adds all of their values to a new list for you."] * 3
    + ["Every option is read by the parser before any of the values can be put into your new list."],
    "file": ["That file holds a list of default values which the program will use when no option is given."] * 3
    + ["All default values are in that file so a program can use them if you give it no other option."],
}


def requests(n, seed=0):
    rng = random.Random(seed)
    topics = rng.choices(list(WORDINGS), k=n)
    return [toys.chat(f"{seed}{i:03} {topic}", rng.choice(WORDINGS[topic]), None) for i, topic in enumerate(topics)]


ROWS = toys.completions(requests(200))


def make(folder, rows=ROWS, options=None, settings=None, callbacks=(), **keywords):
    tokenizer = toys.tokenizer()
    model = toys.model(tokenizer, initializer_range=0.1)
    args = config(
        folder, **{"max_steps": 4, "per_device_train_batch_size": 8, "logging_steps": 500, **(settings or {})}
    )
    return sft(model, tokenizer, rows, args, callbacks=[VocabXCallback(**options or {}), *callbacks], **keywords)


def written(folder, topic):
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = Renderer(tokenizer).question(*toys.parsed([toys.chat(f"7001 {topic}", "?", None)])).prompt
    (ids,) = generate(model, [tokenizer.encode(prompt)], [tokenizer.eos_token_id], 60)
    return tokenizer.decode(ids[:-1]), len(ids)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages") / "out"
    trainer = make(
        folder, settings={"max_steps": 120}, eval_dataset=Dataset.from_list(toys.completions(requests(60, 1)))
    )
    return folder, trainer, trainer.train()


def test_the_model_writes_its_controls_answers_in_fewer_tokens_and_is_judged_against_it(trained):
    folder, _, _ = trained
    control = folder.with_name("out-control")
    for topic, wordings in WORDINGS.items():
        (text, n_tokens), (control_text, n_control) = written(folder, topic), written(control, topic)
        assert text == control_text == wordings[0]
        assert n_tokens < n_control / 3
    report = stored_report(str(folder))
    assert not any("Every option" in token.text for token in report.new_tokens)
    assert report.evaluation["verdict"] != "worse"
    assert report.evaluation["generated_tokens"]["after"] < report.evaluation["generated_tokens"]["before"] / 3
    assert not is_adapted(AutoTokenizer.from_pretrained(control))
    assert_valid(folder)
    assert_valid(control)


def test_each_turn_of_a_chat_thinks_in_the_models_words_and_ends_in_the_datas_label(tmp_path):
    def turn(i):
        topic, label = rng.choice(list(WORDINGS)), rng.choices(["yes", "no"], [3, 1])[0]  # No model can tell which.
        return toys.chat(f"{i:04} {topic}", f"<think>{rng.choice(WORDINGS[topic])}</think>{label}", None)["messages"]

    def answers(chats):
        return {each.texts()[-2]: each.texts()[-1] for chat in chats for each in chat.turns()}

    rng = random.Random(0)
    rows = [{"messages": turn(i) + turn(1000 + i)} for i in range(100)]
    trainer = make(tmp_path / "out", rows, settings={"max_steps": 100})
    with mock.patch.object(running, "training_data", side_effect=running.training_data) as spy:
        trainer.train()
    given, own = answers(toys.parsed(rows)), answers(spy.call_args.args[0])
    assert all(text.rpartition(">")[2] == given[asked].rpartition(">")[2] for asked, text in own.items())
    assert {asked[0] for asked, text in own.items() if text != given[asked]} == {"0", "1"}
    assert any(text.endswith("no") for text in own.values())
    assert_valid(tmp_path / "out")


def test_the_trainer_is_left_with_its_own_settings_and_the_new_vocabulary(trained):
    folder, trainer, result = trained
    assert (trainer.args.output_dir, trainer.args.learning_rate, trainer.args.max_steps) == (str(folder), 1e-2, 120)
    assert trainer.state.global_step == result.global_step == 120
    tokenizer = trainer.processing_class
    assert is_adapted(tokenizer)
    assert ROWS[0]["completion"][0]["content"] in tokenizer.decode(trainer.train_dataset[0]["input_ids"])
    assert trainer.evaluate()["eval_loss"] > 0
    assert not (folder.with_name("out-vocabx") / "unfinished").exists()


@pytest.mark.parametrize(
    ("options", "backs_off"), [({}, True), ({"disabled_steps": ["backoff"]}, False), ({"own_answers": False}, False)]
)
def test_macros_back_off_only_on_own_answers(options, backs_off, trained, tmp_path):
    if "own_answers" not in options:  # A model that answers well enough.
        options = {"teacher": trained[0].with_name("out-control"), **options}
    with mock.patch.object(Backoff, "__call__", autospec=True, side_effect=Backoff.__call__) as backoff:
        make(tmp_path / "out", ROWS[:60], options).train()
    assert backoff.called == backs_off


def test_the_macros_of_a_prebuilt_vocabulary_back_off_on_own_answers_too(trained, vocabx, tmp_path):
    control, data = trained[0].with_name("out-control"), toys.write_examples(tmp_path / "data.jsonl", ROWS)
    assert vocabx("build", "--model", control, "--data", data, "-o", tmp_path / "built")[0] == 0
    with mock.patch.object(Backoff, "__call__", autospec=True, side_effect=Backoff.__call__) as backoff:
        make(tmp_path / "out", ROWS[:60], {"teacher": control, "vocabulary": tmp_path / "built"}).train()
    assert backoff.called


def test_reminders_are_trained_on_in_steps_of_their_own_and_give_no_token(tmp_path, monkeypatch):
    (chat,) = toys.parsed([toys.chat("Go.", "Zebras quietly juggle", None)])
    rewrite, seen = conversion.AnswerRewriter.rewrite, []

    def with_reminders(*arguments):
        own = rewrite(*arguments)
        return own._replace(reminders=[replace(chat, learnt_spans=[(0, 6)])] * len(own.examples))

    def steps(*arguments):
        seen.extend(trainer.processing_class.decode(ids) for ids in trainer.train_dataset["input_ids"])
        seen.append(second_stage_steps(*arguments))
        return 1

    monkeypatch.setattr(conversion.AnswerRewriter, "rewrite", with_reminders)
    monkeypatch.setattr(running, "second_stage_steps", steps)
    trainer = make(tmp_path / "out")
    trainer.train()
    *texts, n_steps = seen
    assert sum(text.endswith("Zebras") for text in texts) == len(texts) / 2
    assert n_steps == 2 * second_stage_steps(4, len(texts) // 16)
    assert not [token for token in stored_report(str(tmp_path / "out")).new_tokens if "Zebras" in token.text]


def test_the_first_stage_is_the_plain_fine_tune_bit_for_bit(tmp_path):
    make(tmp_path / "out").train()
    tokenizer = toys.tokenizer()
    args = config(tmp_path / "plain", max_steps=4, per_device_train_batch_size=8)
    plain = sft(toys.model(tokenizer, initializer_range=0.1), tokenizer, ROWS, args)
    plain.train()
    control = AutoModelForCausalLM.from_pretrained(tmp_path / "out-control")
    torch.testing.assert_close(control.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=4, target_modules=["q_proj"])], ids=["full", "LoRA"])
def test_a_run_that_is_killed_in_any_stage_resumes_to_the_same_weights_and_answers_nothing_twice(
    lora, tmp_path, monkeypatch
):
    def run(name, resume=False):
        settings = {"save_strategy": "steps", "save_steps": 2}
        trainer = make(tmp_path / name, ROWS[:60], settings=settings, peft_config=lora)
        trainer.train(resume_from_checkpoint=resume)
        return AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()

    def killed_at(holder, name, n_calls, resume=True):
        stock, calls = getattr(holder, name), iter(range(n_calls - 1))

        def kill(*arguments, **keywords):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return stock(*arguments, **keywords)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(holder, name, kill)
            run("out", resume)

    monkeypatch.setattr(answerer, "_CHUNK", 16)
    whole, asked, complete = run("whole"), [], engines.complete
    monkeypatch.setattr(
        engines, "complete", lambda *a, **k: asked.extend(each.prompt for each in a[2]) or complete(*a, **k)
    )
    killed_at(SFTTrainer, "training_step", 3, resume=False)
    killed_at(engines, "_on_transformers", 2)
    killed_at(SFTTrainer, "training_step", 3)
    assert [path.name for path in (tmp_path / "out-vocabx" / "unfinished").glob("checkpoint-*")] == ["checkpoint-2"]
    torch.testing.assert_close(run("out", resume=True), whole, rtol=0, atol=0)
    assert len(asked) == len(set(asked)) > 16


def test_qlora_takes_two_stages_and_exports_both(tmp_path):
    pytest.importorskip("bitsandbytes")
    tokenizer = toys.tokenizer()
    toys.model(tokenizer, hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path / "base")
    args = config(tmp_path / "out", model_init_kwargs={"quantization_config": BitsAndBytesConfig(load_in_4bit=True)})
    lora = LoraConfig(r=4, target_modules=["q_proj"])
    sft(str(tmp_path / "base"), tokenizer, ROWS[:40], args, callbacks=[VocabXCallback()], peft_config=lora).train()
    assert_valid(tmp_path / "out")
    assert_valid(tmp_path / "out-control")
    assert stored_report(str(tmp_path / "out")).evaluation


def test_a_users_own_model_beside_the_output_stays(base_folder, tmp_path):
    before = toys.contents(shutil.copytree(base_folder, tmp_path / "out-control"))
    for _ in range(2):
        make(tmp_path / "out", ROWS[:40]).train()
    assert toys.contents(tmp_path / "out-control") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-control", "out-control-2", "out-vocabx"]


def test_a_run_that_starts_from_an_earlier_control_leaves_it_alone(trained, vocabx, tmp_path):
    start = shutil.copytree(trained[0].with_name("out-control"), tmp_path / "out-control")
    before, data = toys.contents(start), toys.write_examples(tmp_path / "train.jsonl", requests(40, 2))
    vocabx("adapt", "--model", start, "--data", data, "-o", tmp_path / "out", "--epochs", 1)
    assert toys.contents(start) == before
    assert_valid(tmp_path / "out-control-2")


def test_a_worse_model_names_the_control_to_serve(tmp_path, monkeypatch, caplog):
    compare = conversion.compare
    monkeypatch.setattr(conversion, "compare", lambda *arguments: compare(*arguments) | {"verdict": "worse"})
    make(tmp_path / "out", ROWS[:40]).train()
    assert f"Serve {tmp_path / 'out-control'} in its place." in caplog.text
    assert "stage 1 of 2" in caplog.text and "stage 2 of 2" in caplog.text


def test_more_prompts_get_the_datas_system_prompt_and_leave_the_evaluation_unseen(tmp_path):
    def with_system(rows):
        return [{"messages": [{"role": "system", "content": "Explain."}, *row["messages"]]} for row in rows]

    evaluation, logs = requests(20, 1), [f"9{i:03} file" for i in range(10)]
    options = {"prompts": logs + [row["messages"][0]["content"] for row in evaluation]}
    evaluation = Dataset.from_list(with_system(evaluation))
    trainer = make(tmp_path / "out", with_system(requests(40)), options, eval_dataset=evaluation)
    answered = conversion.AnswerRewriter.answered
    with mock.patch.object(conversion.AnswerRewriter, "answered", autospec=True, side_effect=answered) as spy:
        trainer.train()
    assert [prompt.turn.texts() for prompt in spy.call_args.args[1]] == [["Explain.", log] for log in logs]
    assert stored_report(str(tmp_path / "out")).evaluation["data"].startswith("20 held-out")


@pytest.mark.parametrize("escapes", [False, True])
@pytest.mark.parametrize(
    ("words", "joint", "end"),
    [
        ("заказ уже в пути и придёт завтра мы проверили ваш платёж он был отклонён банком", " ", "."),
        ("结构 比较 清晰 论点 缺乏 足够 证据 支持 语言 表达 流畅 自然 结尾 部分 略显 仓促", "", "。"),
    ],
    ids=["Russian", "Chinese"],
)
def test_prose_takes_two_stages_however_its_json_was_saved(words, joint, end, escapes, tmp_path):
    rng = random.Random(0)
    answers = [{"why": joint.join(rng.sample(words.split(), 12)) + end} for _ in range(60)]
    rows = [toys.chat(f"Essay {i}", json.dumps(each, ensure_ascii=escapes)) for i, each in enumerate(answers)]
    assert make(tmp_path / "out", rows).vocabx.stages


def test_the_scripts_callbacks_and_evaluation_belong_to_the_first_stage(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, **best}
    evaluation = Dataset.from_list(toys.completions(requests(8, 1)))
    trainer = make(tmp_path / "out", ROWS[:40], None, settings, [EarlyStoppingCallback(5)], eval_dataset=evaluation)
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [2, 4]
    assert any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks)
    assert_valid(tmp_path / "out")


def test_answers_without_prose_take_one_stage(tmp_path):
    rows = [toys.chat(f"Ticket {i}", json.dumps({"queue": ("cards", "loans")[i % 2]})) for i in range(60)]
    trainer = make(tmp_path / "out", rows)
    assert is_adapted(trainer.processing_class)
    trainer.train()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("cause", ["a stream", "no prompts", "its own optimizer"])
def test_where_nothing_can_be_generated_less_is_fused_and_that_is_said(cause, tmp_path, caplog):
    def trainer_for(options):
        rows = [{"text": text} for text in toys.texts(requests(60))] if cause == "no prompts" else ROWS[:60]
        trainer = make(
            tmp_path / "out", Dataset.from_list(rows).to_iterable_dataset() if cause == "a stream" else rows, options
        )
        if cause == "its own optimizer":
            trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
        return trainer

    with pytest.raises(VocabXError, match=f"{cause}.*own_answers=False"):
        trainer_for({"own_answers": True}).train()
    trainer_for({}).train()
    assert cause in caplog.text and "less of the prose is fused" in caplog.text
    assert stored_report(str(tmp_path / "out")).options["own_answers"] is False
    assert not (tmp_path / "out-control").exists()
    assert_valid(tmp_path / "out")


@pytest.mark.parametrize("cause", ["asked for", "a stream", "its own optimizer", "a swap alone"])
def test_one_stage_on_prose_takes_only_a_vocabulary_that_was_built_for_it(cause, vocabx, base_folder, tmp_path):
    inputs = ("--model", base_folder, "--data", toys.write_examples(tmp_path / "data.jsonl", ROWS[:60]))

    def train(name, *flags):
        built, out = tmp_path / name, tmp_path / f"{name}-out"
        assert vocabx("build", *inputs, "-o", built, *flags)[0] == 0
        if cause == "a swap alone":
            code, _, errors = vocabx("adapt", *inputs, "-o", out, "--vocabulary", built, "--epochs", 0)
            if code:
                raise VocabXError(" ".join(errors.split()))
            return out
        rows = Dataset.from_list(ROWS[:60]).to_iterable_dataset() if cause == "a stream" else ROWS[:60]
        trainer = make(out, rows, {"vocabulary": built, "own_answers": False if cause == "asked for" else "auto"})
        if cause == "its own optimizer":
            trainer.create_optimizer()
        trainer.train()
        return out

    with pytest.raises(VocabXError, match="Build it again with --own-answers false"):
        train("two")
    assert is_adapted(AutoTokenizer.from_pretrained(train("one", "--own-answers", "false")))


def test_a_checkpoint_of_a_run_in_one_stage_resumes_in_one(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2}
    make(tmp_path / "out", ROWS[:60], {"own_answers": False}, settings).train()
    whole = (tmp_path / "out" / "model.safetensors").read_bytes()
    make(tmp_path / "out", ROWS[:60], None, settings).train(str(tmp_path / "out" / "checkpoint-2"))
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == whole
    assert not (tmp_path / "out-control").exists()


def test_a_teacher_stands_in_for_the_first_stage_and_answers_more_prompts(trained, tmp_path, monkeypatch):
    teacher, logs = trained[0].with_name("out-control"), [f"9{i:03} file" for i in range(40)]
    parsers = [row for row in ROWS if "parser" in row["prompt"][0]["content"]]

    def convert(name):
        callback = VocabXCallback(teacher=teacher, teacher_cache=tmp_path / "cache", prompts=logs)
        args = config(tmp_path / name, max_steps=40, learning_rate=3e-3)
        sft(str(teacher), AutoTokenizer.from_pretrained(teacher), parsers, args, callbacks=[callback]).train()
        return callback.report

    report = convert("out")
    assert any("holds a list of default values" in token.text for token in report.new_tokens)
    assert report.options["preset"] == "distill" and "trained on" in report.evaluation["data"]
    assert not (tmp_path / "out-control").exists()
    monkeypatch.delattr(engines, "complete")
    assert convert("again").fingerprint == report.fingerprint


def test_adapt_takes_two_stages_and_goes_on_after_a_kill(vocabx, base_folder, tmp_path, monkeypatch):
    data = toys.write_examples(tmp_path / "train.jsonl", requests(60))
    words = ("adapt", "--model", base_folder, "--data", data, "-o", tmp_path / "out", "--control", "--json")
    with monkeypatch.context() as patch:
        patch.setattr(running, "swap_in_trainer", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert vocabx(*words)[0] == 130
    monkeypatch.delattr(engines, "complete")
    monkeypatch.delattr(running.Stages, "_train_first_stage")
    _, output, errors = vocabx(*words)
    assert output, errors
    assert "held-out" in json.loads(output)["evaluation"]["data"]
    assert_valid(tmp_path / "out")
    assert_valid(tmp_path / "out-control")


def test_examples_that_the_script_took_out_later_are_not_trained_on(tmp_path):
    trainer = make(tmp_path / "out", ROWS[:40])
    trainer.train_dataset = trainer.train_dataset.select(range(10))
    with pytest.raises(VocabXError, match="other examples"):
        trainer.train()


def test_examples_may_be_shuffled_later_but_not_exchanged(tmp_path):
    trainer = make(tmp_path / "out", ROWS[:40])
    given, trainer.train_dataset = trainer.train_dataset, make(tmp_path / "other", ROWS[40:80]).train_dataset
    with pytest.raises(VocabXError, match="other examples"):
        trainer.train()
    trainer.train_dataset = given.shuffle(seed=0)
    trainer.train()
    assert_valid(tmp_path / "out")


CACHES = {
    "plain": {},
    "sliding": {"model_type": "mistral", "sliding_window": 4},
    "hybrid": {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("cache", CACHES)
def test_dropping_finished_rows_changes_no_answer(cache):
    rng, tokenizer = random.Random(0), toys.tokenizer()
    model, stops = toys.model(tokenizer, initializer_range=0.5, **CACHES[cache]), list(range(0, 1500, 9))
    prompts = [rng.choices(range(1500), k=rng.randint(1, 9)) for _ in range(24)]
    expected, n_rows = generate_from_inputs(model, left_padded(prompts, 0), stops, 20), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: n_rows.append(given[0].shape))
    n_finished = []
    assert generate(model, prompts, stops, 20, n_finished.append) == expected
    assert sum(n_finished) == len(prompts) > max(n_finished)  # Progress shows before the batch ends.
    assert n_rows[0][0] == 24 > 3 * n_rows[-1][0]
    assert cache == "hybrid" or all(width == 1 for _, width in n_rows[1:])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("own_lengths", [(0,), (0, 1, 3), (2, 21)], ids=["equal", "alike", "far apart"])
def test_reading_a_shared_prefix_once_changes_no_answer(own_lengths, cache):
    rng, tokenizer = random.Random(0), toys.tokenizer()
    model, stops = toys.model(tokenizer, initializer_range=0.5, **CACHES[cache]), list(range(0, 1500, 9))
    prefix = rng.choices(range(1500), k=20)
    prompts = [prefix + rng.choices(range(1500), k=rng.choice(own_lengths)) for _ in range(24)]
    expected, shapes = generate_from_inputs(model, left_padded(prompts, 0), stops, 20), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    assert generate(model, prompts, stops, 20) == expected
    assert shapes[0][0] == len(own_lengths)
    assert cache == "hybrid" or shapes[1] == (24, max(*own_lengths, 1))


def test_a_frozen_head_is_not_repeated_for_each_row():
    model = toys.model(toys.tokenizer()).requires_grad_(False)
    n_tokens, width = model.lm_head.weight.shape
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        generate(model, [[600, 601], [602, 603], [604]], [0], 2)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [width, n_tokens] in shapes
    assert [3, width, n_tokens] not in shapes


@pytest.mark.parametrize(
    ("autocast", "expected"),
    [(None, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)],
)
def test_a_float32_model_answers_with_bfloat16_activations_only_under_that_autocast(autocast, expected):
    model, dtypes = toys.model(toys.tokenizer()), []
    model.model.norm.register_forward_pre_hook(lambda _, given: dtypes.append(given[0].dtype))
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        generate(model, [[600, 601], [602]], [0], 3)
        assert set(dtypes) == {expected}
        model(torch.tensor([[600]]))
    assert dtypes[-1] == torch.float32


@pytest.mark.parametrize("has_evaluation", [False, True])
def test_a_rendered_prompt_that_was_trained_on_is_not_held_out_with_another_answer(has_evaluation, tmp_path):
    def rendered(rows, ending=""):
        pairs = (row["messages"] for row in rows)
        return [{"text": f"{asked['content']}\n### Answer: {answer['content']}{ending}"} for asked, answer in pairs]

    evaluation = Dataset.from_list(rendered(requests(60)[:15] + requests(20, 1), " Thank you."))
    trainer = make(tmp_path / "out", rendered(requests(60)), eval_dataset=evaluation if has_evaluation else None)
    trainer.train()
    expected = "20 held-out examples" if has_evaluation else "6 examples that the control trained on"
    assert stored_report(str(tmp_path / "out")).evaluation["data"] == expected
