import functools

import pytest
import torch
import toys
from trainers import config, sft

from vocabx_hf import VocabXCallback, VocabXError

MARKER = "### Answer:\n"
EXAMPLES = [
    {"text": f"{user['content']}\n{MARKER}{answer['content']}"}
    for _, user, answer in (example["messages"] for example in toys.tickets(60))
]


def label_after(examples, wanted):
    wanted, width = [int(i) for i in wanted], max(len(example["input_ids"]) for example in examples)
    ids, labels = torch.zeros(len(examples), width, dtype=torch.long), torch.full((len(examples), width), -100)
    for i, own in enumerate(example["input_ids"] for example in examples):
        ids[i, : len(own)] = torch.tensor(own)
        for end in range(len(wanted), len(own)):
            if own[end - len(wanted) : end] == wanted:
                labels[i, end : len(own)] = ids[i, end : len(own)]
    return {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}


class Holder:
    def __init__(self, name, ids):
        self.name = name
        setattr(self, name, ids)

    def __call__(self, examples):
        return label_after(examples, getattr(self, self.name))


COLLATORS = {
    "as TRL's was": lambda ids, _: Holder("response_token_ids", ids),
    "tuple": lambda ids, _: Holder("answer_start", tuple(ids)),
    "tensor": lambda ids, _: Holder("marker", torch.tensor(ids)),
    "partial": lambda ids, _: functools.partial(lambda examples, marker: label_after(examples, marker), marker=ids),
    "global text": lambda _, tokenizer: lambda examples: label_after(examples, tokenizer.encode(MARKER)),
}


def trainer_with(make, folder):
    tokenizer = toys.tokenizer()
    collator = make(tokenizer.encode(MARKER), tokenizer)
    keywords = {"data_collator": collator, "callbacks": [VocabXCallback(vocab_size=1024, own_answers=False)]}
    return sft(toys.model(tokenizer), tokenizer, EXAMPLES, config(folder), **keywords)


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_that_finds_a_marker_by_its_ids_labels_every_answer(name, tmp_path):
    trainer = trainer_with(COLLATORS[name], tmp_path)
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    answers = [trainer.processing_class.decode(each[each != -100], skip_special_tokens=True) for each in labels]
    assert answers == [example["text"].partition(MARKER)[2] for example in EXAMPLES]


def test_a_collators_other_numbers_and_its_closure_are_left_alone(tmp_path):
    numbers = [700, 1100, 1400, 1450]

    def make(ids, _):
        collator = Holder("response_template", ids)
        collator.task_ids = collator.answer_lengths = numbers
        return collator

    trainer_with(make, tmp_path).train()
    trainer = trainer_with(
        lambda *_: lambda rows: numbers and label_after(rows, trainer.processing_class.encode(MARKER)), tmp_path
    )
    trainer.train()
    assert numbers == [700, 1100, 1400, 1450]


def test_a_collator_that_finds_a_marker_goes_through_two_stages(tmp_path):
    tokenizer, callback = toys.tokenizer(), VocabXCallback(vocab_size=1024)
    collator = Holder("response_token_ids", tokenizer.encode(MARKER))
    sft(
        toys.model(tokenizer),
        tokenizer,
        EXAMPLES,
        config(tmp_path / "out"),
        data_collator=collator,
        callbacks=[callback],
    ).train()
    assert callback.report.evaluation and tokenizer.decode(collator.response_token_ids) == MARKER


def test_training_does_not_start_without_labels(tmp_path):
    trainer = trainer_with(lambda *_: lambda examples: label_after(examples, [5, 5, 5]), tmp_path)
    with pytest.raises(VocabXError, match="None of the first 60 examples has a label"):
        trainer.train()
    assert trainer.state.global_step == 0
