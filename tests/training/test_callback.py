import copy
import functools
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import toys
import trl
from datasets import Dataset, IterableDataset
from peft import LoraConfig
from trainers import STOCK_BATCHES, config, losses, sft
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainerCallback
from trl import SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

from vocabx_hf import (
    VocabXCallback,
    VocabXConfig,
    VocabXError,
    VocabXSFTTrainer,
    VocabXTokenizerTrainer,
    make_sft_trainer,
    resize_and_remap_embeddings,
)
from vocabx_hf.measure.quality import measure_quality
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import Report, saving
from vocabx_hf.training import examples as streamed

ROWS = toys.tickets(60)
TEXTS = [{"text": text} for text in toys.texts(ROWS)]
TOOLS = [{**row, "tools": json.dumps([{"name": "open_ticket", "description": "Opens a ticket"}])} for row in ROWS]
OTHER = Dataset.from_list([toys.chat(f"{i} an evaluation phrase", f"{toys.NEW_WORD} {i}") for i in range(40)])
PACKED = {"packing": True, "max_length": 96}

# name: (the trainer's rows, the same as the vocabulary sees them, config, trainer keywords)
SHAPES = {
    "text": (TEXTS, TEXTS, {}, {}),
    "text field": ([{"body": row["text"]} for row in TEXTS], TEXTS, {"dataset_text_field": "body"}, {}),
    "plain completion": (*[toys.completions(ROWS, plain=True)] * 2, {}, {}),
    "chat completion": (*[toys.completions(ROWS)] * 2, {}, {}),
    "messages": (ROWS, ROWS, {}, {}),
    "tools": (TOOLS, TOOLS, {}, {}),
    "formatting_func": (ROWS, TEXTS, {}, {"formatting_func": lambda row: toys.texts([row])[0]}),
    "eval sets": (ROWS, ROWS, {"eval_strategy": "steps", "eval_steps": 3}, {"eval_dataset": {"a": OTHER, "b": OTHER}}),
    "iterable": (Dataset.from_list(ROWS).to_iterable_dataset(), ROWS, {}, {}),
    "assistant_only_loss": (ROWS, ROWS, {"assistant_only_loss": True}, {}),
    "bfd": (ROWS, ROWS, {**PACKED, "packing_strategy": "bfd"}, {}),
    "bfd_split": (ROWS, ROWS, {**PACKED, "packing_strategy": "bfd_split"}, {}),
    "wrapped": (ROWS, ROWS, {**PACKED, "packing_strategy": "wrapped"}, {}),
    "padding_free": (ROWS, ROWS, {"padding_free": True, "max_length": None}, {}),
}


def pair(**changes):
    tokenizer = toys.tokenizer()
    return toys.model(tokenizer, **changes), tokenizer


def swapped_by_hand(model, base, rows, eval_data=None):
    new = VocabXTokenizerTrainer(base, vocab_size=1024, own_answers=False).train_from_iterator(
        rows, eval_data=eval_data
    )
    return resize_and_remap_embeddings(model, base, new), new


def with_callback(model, tokenizer, rows, args, **keywords):
    return sft(model, tokenizer, rows, args, callbacks=[VocabXCallback(vocab_size=1024, **STOCK_BATCHES)], **keywords)


def assert_same_training(ours, theirs):
    assert list(ours.train_dataset) == list(theirs.train_dataset)
    for trainer in (ours, theirs):
        trainer.train()
    assert len(losses(ours)) >= 3
    assert losses(ours) == losses(theirs)


@pytest.mark.parametrize("shape", SHAPES)
def test_ids_labels_and_losses_equal_those_of_a_manual_swap(shape, tmp_path):
    rows, seen, settings, keywords = SHAPES[shape]
    ours = with_callback(*pair(), rows, config(tmp_path / "a", **settings), **keywords)
    by_hand = swapped_by_hand(*pair(), seen, OTHER if "eval_dataset" in keywords else None)
    theirs = sft(*by_hand, rows, config(tmp_path / "b", **settings), **keywords)
    assert_same_training(ours, theirs)
    assert ours.processing_class.vocabx_report.rows["new"]["structure"] > 0
    assert_valid(tmp_path / "a")


@pytest.mark.parametrize(
    "shape", ["plain completion", "tools", "eval sets", "assistant_only_loss", "bfd", "padding_free"]
)
def test_each_shape_goes_through_two_stages(shape, tmp_path):
    rows, _, settings, keywords = SHAPES[shape]
    trainer = sft(*pair(), rows, config(tmp_path / "out", **settings), callbacks=[VocabXCallback()], **keywords)
    trainer.train()
    assert trainer.processing_class.vocabx_report.evaluation
    assert_valid(tmp_path / "out")
    assert_valid(tmp_path / "out-control")


@pytest.mark.parametrize("source", ["file", "tokenizer"])
def test_chat_template_path_is_applied_before_the_vocabulary_is_learnt(source, tmp_path):
    template = toys.TEMPLATE.replace("<|im_start|>", "<|turn|>")
    model, base = pair()
    if source == "file":
        (path := tmp_path / "chat.jinja").write_text(template)
        base.chat_template = template
    else:
        other = toys.tokenizer(template=template)
        other.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
        other.save_pretrained(path := tmp_path / "other")
        torch.manual_seed(42)
        trl.clone_chat_template(model, base, str(path))
    ours = with_callback(*pair(), ROWS, config(tmp_path / "a", chat_template_path=str(path)))
    assert_same_training(ours, sft(*swapped_by_hand(model, base, ROWS), ROWS, config(tmp_path / "b")))
    assert ours.args.chat_template_path == str(path)
    assert AutoTokenizer.from_pretrained(tmp_path / "a").chat_template == template
    assert_valid(tmp_path / "a")


def test_an_endless_stream_is_learnt_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "MAX_STREAMED_EXAMPLES", 80)
    stream = IterableDataset.from_generator(lambda: (toys.tickets(1, seed)[0] for seed in itertools.count()))
    assert with_callback(*pair(), stream, config(tmp_path)).processing_class.vocabx_report.data["rows"] == 80


@pytest.mark.parametrize(
    "collate",
    [lambda tokenizer: DataCollatorForLanguageModeling(tokenizer, mlm=False), lambda t: TrlCollator(t.pad_token_id)],
)
def test_the_scripts_own_tokenizer_model_and_collator_follow_the_swap(collate, tmp_path):
    model, tokenizer = pair()
    collator = collate(tokenizer)
    trainer = with_callback(model, tokenizer, ROWS, config(tmp_path), data_collator=collator)
    assert trainer.model is model
    assert len(tokenizer) == len(model.lm_head.weight) == 1024
    padded = collator([{"input_ids": [5]}, {"input_ids": [5, 6]}])["input_ids"]
    assert tokenizer.convert_ids_to_tokens(int(padded[0, 1])) == "<pad>"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_valid(tmp_path)


def test_a_model_given_by_name_ends_as_a_folder_that_stock_loaders_read(base_folder, tmp_path):
    callback = VocabXCallback()
    trainer = SFTTrainer(str(base_folder), config(tmp_path), None, Dataset.from_list(ROWS), callbacks=[callback])
    trainer.train()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor([tokenizer.encode(TEXTS[0]["text"])])
    torch.testing.assert_close(model(ids).logits, trainer.model.eval()(ids).logits)
    assert json.loads((tmp_path / "vocabx_report.json").read_text()) == callback.report.to_dict()
    assert model.config.use_cache


def test_subclasses_and_the_unpatched_routes_give_the_same_result(tmp_path):
    class Mine(SFTTrainer):
        def __init__(self, *positional, flavour, **keywords):
            super().__init__(*positional, **keywords)

    options = {"vocab_size": 1024, **STOCK_BATCHES}
    trainers = [
        with_callback(*pair(), ROWS, config(tmp_path / "a")),
        with_callback(*pair(), ROWS, config(tmp_path / "b"), make=Mine, flavour="mint"),
        sft(*pair(), ROWS, config(tmp_path / "c"), VocabXSFTTrainer, vocabx=options),
        sft(*pair(), ROWS, config(tmp_path / "d"), make_sft_trainer, vocabx=options),
    ]
    for trainer in trainers:
        trainer.train()
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "abcd"}) == 1


def test_a_train_that_passes_ours_by_is_refused_and_one_that_wraps_it_runs(tmp_path):
    class Bypassing(SFTTrainer):
        def train(self):
            return Trainer.train(self)

    with pytest.raises(VocabXError, match="without the callback's train"):
        with_callback(*pair(), ROWS, config(tmp_path / "a"), make=Bypassing).train()
    trainer = with_callback(*pair(), ROWS, config(tmp_path / "b"))
    trainer.train = functools.partial(trainer.train)
    trainer.train()
    assert_valid(tmp_path / "b")


def test_the_saving_and_the_verdict_are_logged_through_the_trainer(tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.update(logs)

    logged, callback = {}, VocabXCallback(own_answers=True)
    sft(*pair(), ROWS, config(tmp_path / "out"), callbacks=[callback, Logger()]).train()
    assert logged["vocabx/answer_tokens_saved"] == saving(callback.report.tokens["fields"]["assistant"])
    assert logged["vocabx/generated_tokens_saved"] == saving(callback.report.evaluation["generated_tokens"])
    assert logged["vocabx/verdict"] == {"worse": -1, "unclear": 0}[callback.report.evaluation["verdict"]]


def test_only_making_the_callback_patches_trl():
    code = (
        "import trl; stock = trl.SFTTrainer.__init__; from vocabx_hf import *; print(trl.SFTTrainer.__init__ is stock)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("True\n")


def test_a_second_trainer_without_the_callback_is_left_alone(tmp_path):
    with_callback(*pair(), ROWS, config(tmp_path / "a"))
    trainer = sft(*pair(), ROWS, config(tmp_path / "b"))
    trainer.train()
    assert trainer.processing_class.get_vocab() == toys.tokenizer().get_vocab()
    assert not (tmp_path / "b" / "vocabx_report.json").exists()


def test_the_offline_route_trains_from_an_adapted_folder_with_the_same_callback(
    vocabx, base_folder, data_file, tmp_path
):
    swapped, trained = tmp_path / "swapped", tmp_path / "trained"
    assert vocabx("adapt", "--model", base_folder, "--data", data_file, "--epochs", 0, "-o", swapped)[0] == 0
    with_callback(str(swapped), None, ROWS[:20], config(trained)).train()
    assert_valid(trained)
    for name in ("vocabx_tokens.tsv", "model.safetensors"):
        assert ((swapped / name).read_bytes() == (trained / name).read_bytes()) == name.startswith("vocabx")


def test_an_optimizer_over_all_parameters_trains_the_new_rows_of_an_untied_head(tmp_path):
    model, tokenizer = pair(tie_word_embeddings=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    trainer = with_callback(model, tokenizer, ROWS, config(tmp_path), optimizers=(optimizer, None))
    (token,) = tokenizer.encode('{"queue": "')
    before = model.lm_head.weight[token].clone()
    trainer.train()
    assert not torch.equal(model.lm_head.weight[token], before)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2, target_modules="all-linear")], ids=["full", "lora"])
def test_evaluation_rows_give_the_report_the_quality_of_the_saved_model(lora, tmp_path, caplog):
    held_out = [*toys.tickets(3, seed=1), toys.chat("too long " * 2000, "Yes")]
    with_callback(*pair(), ROWS, config(tmp_path), eval_dataset=Dataset.from_list(held_out), peft_config=lora).train()
    report = Report.load(tmp_path / "vocabx_report.json", tmp_path / "vocabx_tokens.tsv")
    stored, reloaded = (
        report.quality,
        (kind.from_pretrained(tmp_path) for kind in (AutoModelForCausalLM, AutoTokenizer)),
    )
    quality, _ = measure_quality(*reloaded, toys.parsed(held_out[:3]), report)
    assert stored["bits_per_byte"] == pytest.approx(quality["bits_per_byte"], abs=1e-3)
    assert (stored["data"], stored["control"]) == ("3 evaluation examples", None)
    assert "failed to stop" in caplog.text
    assert "failed to stop" in (tmp_path / "README.md").read_text()


def test_a_model_that_cannot_be_scored_is_still_saved(tmp_path, caplog, monkeypatch):
    model, tokenizer = pair()
    monkeypatch.setattr(model, "generate", lambda **_: torch.empty(1 << 60))
    with_callback(model, tokenizer, ROWS, config(tmp_path), eval_dataset=OTHER).train()
    assert "could not be scored" in caplog.text
    assert_valid(tmp_path)


def test_a_model_that_is_split_by_context_is_saved_and_not_scored(tmp_path, caplog):
    class SplitByContext(TrainerCallback):
        def on_train_end(self, args, *_, **__):
            args.parallelism_config = SimpleNamespace(cp_size=2)

    trainer = with_callback(*pair(), ROWS, config(tmp_path), eval_dataset=OTHER)
    trainer.add_callback(SplitByContext())
    trainer.train()
    assert "split by context cannot be scored" in caplog.text
    assert trainer.processing_class.vocabx_report.quality is None
    assert_valid(tmp_path)


def test_packing_is_mentioned_once(tmp_path, caplog):
    with_callback(*pair(), ROWS, config(tmp_path, **PACKED)).train()
    assert caplog.text.count("fewer steps") == 1


TOKENIZED = Dataset.from_list([{"input_ids": [1, 2, 3]}] * 8)


def freeze(model):
    model.get_input_embeddings().requires_grad_(False)


def add_table(model):
    model.model.per_layer = torch.nn.Embedding(model.config.vocab_size, 4)


def quantise(model):
    model.is_quantized, model.quantization_method = True, "gptq"


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("pre-tokenized", lambda model, call: call.update(rows=TOKENIZED)),
        ("pre-tokenized", lambda model, call: call.update(eval_dataset={"a": TOKENIZED})),
        (
            "skip_prepare_dataset",
            lambda model, call: setattr(call["args"], "dataset_kwargs", {"skip_prepare_dataset": 1}),
        ),
        (
            "optimizer",
            lambda model, call: call.update(optimizers=(torch.optim.SGD(model.model.layers.parameters()), None)),
        ),
        ("frozen", lambda model, call: freeze(model)),
        ("token-indexed table, model.per_layer.weight", lambda model, call: add_table(model)),
        ("quantised with gptq", lambda model, call: quantise(model)),
        ("empty", lambda model, call: call.update(rows=Dataset.from_dict({"text": []}))),
    ],
)
def test_what_would_train_wrongly_is_refused_by_name_and_changes_nothing(message, change, tmp_path):
    model, tokenizer = pair()
    call = {"rows": ROWS, "args": config(tmp_path)}
    change(model, call)
    with pytest.raises(VocabXError, match=message):
        with_callback(model, tokenizer, **call)
    assert len(tokenizer) == len(model.lm_head.weight) == len(toys.tokenizer())


def test_a_callback_added_late_or_passed_as_a_class_is_refused(tmp_path):
    with pytest.raises(VocabXError, match="not the class"):
        sft(*pair(), ROWS, config(tmp_path), callbacks=[VocabXCallback])
    trainer = sft(*pair(), ROWS, config(tmp_path))
    trainer.add_callback(VocabXCallback())
    with pytest.raises(VocabXError, match="too late"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_model_and_a_tokenizer_of_different_vocabularies_are_refused(tmp_path):
    model, tokenizer = pair()
    fresh_model, fresh_tokenizer = copy.deepcopy((model, tokenizer))
    with_callback(model, tokenizer, ROWS, config(tmp_path))
    for mismatched in ((model, fresh_tokenizer), (fresh_model, tokenizer)):
        with pytest.raises(VocabXError, match="different vocabularies"):
            with_callback(*mismatched, ROWS, config(tmp_path))


def test_the_base_models_folder_is_not_trained_over(base_folder):
    with pytest.raises(VocabXError, match="base model's own folder"):
        with_callback(str(base_folder), None, ROWS, config(base_folder))


def test_savings_are_measured_on_the_evaluation_data_and_the_run_ends_by_saying_where_the_results_are(tmp_path, caplog):
    trainer = with_callback(*pair(), ROWS, config(tmp_path), eval_dataset=Dataset.from_list(toys.tickets(3, seed=1)))
    trainer.train()
    report = trainer.processing_class.vocabx_report
    assert (report.tokens["data"], report.data["learnt_from"]) == ("3 held-out examples", len(ROWS))
    assert (
        caplog.messages[-1] == f"vocabx: the model is in {tmp_path}, and its report is {tmp_path}/vocabx_report.html."
    )


def test_an_adapted_model_is_no_control_and_ignored_options_are_named(adapted_folder, tmp_path, caplog):
    with pytest.raises(VocabXError, match="control from the base model"):
        sft(str(adapted_folder), None, ROWS, config(tmp_path), callbacks=[VocabXCallback(method="none")])
    sft(str(adapted_folder), None, ROWS, config(tmp_path), callbacks=[VocabXCallback(vocab_size=600, preset="max")])
    assert "the swap is skipped. These options are ignored: vocab_size, preset." in caplog.text


def test_functions_that_may_hold_old_ids_are_named(tmp_path, caplog):
    with_callback(*pair(), ROWS, config(tmp_path, loss_type="nll"), compute_metrics=lambda _: {})
    assert "If compute_metrics holds any" in caplog.text


def test_the_head_as_a_lora_target_gets_no_adapter_and_does_not_train_in_full(tmp_path, caplog):
    with pytest.raises(VocabXError, match="names only the embedding or the head"):
        with_callback(*pair(), ROWS, config(tmp_path), peft_config=LoraConfig(target_modules=["lm_head"]))
    lora = LoraConfig(target_modules=["q_proj", "lm_head"])
    trainer = with_callback(*pair(), ROWS, config(tmp_path), peft_config=lora)
    assert "get no adapter" in caplog.text
    assert max(weights.numel() for weights in trainer.model.parameters() if weights.requires_grad) < 1024 * 32 / 2


def test_a_preset_that_was_chosen_stays_under_a_teacher():
    presets = [each.for_a_teacher().preset_name for each in (VocabXConfig(preset="safe"), VocabXConfig())]
    assert presets == ["safe", "distill"]
