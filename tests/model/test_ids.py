"""What held token ids keeps its meaning: bans, biases and lists of ids in a config, and a trainer's other models."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import toys
from transformers import AutoConfig, AutoModel, NoBadWordsLogitsProcessor

from vocabx_hf import VocabXError, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.model.remap import embedding_parameters, undo_swap
from vocabx_hf.training.checks import check_other_models

ANSWERS = [row["messages"][-1]["content"] for row in toys.tickets(10, seed=3)]
RULES = {
    "bad_words_ids": lambda ids: [ids],
    "force_words_ids": lambda ids: [[ids]],
    "sequence_bias": lambda ids: [[ids, -5.0]],
    "suppress_tokens": lambda ids: ids,
    "stop_token_ids": lambda ids: ids,
}


def learn(style, generation=None, **options):
    trainer = VocabXTokenizerTrainer(
        toys.tokenizer(style), vocab_size=1280, model_config={"generation": generation or {}}, **options
    )
    return trainer.train_from_iterator(toys.tickets())


@functools.cache
def unaware(style):
    """A vocabulary that was built with no knowledge of any ban."""
    return learn(style)


def swapped(style, new, **settings):
    base = toys.tokenizer(style)
    model = toys.model(base)
    vars(model.generation_config).update(settings)
    return resize_and_remap_embeddings(model, base, new)


def holding(tokenizer, word):
    return {i for i in range(len(tokenizer)) if word in tokenizer.decode([i])}


def is_blocked(bad_words_ids, ids, vocab_size):
    ban = NoBadWordsLogitsProcessor(bad_words_ids)
    steps = range(1, len(ids))
    return any(ban(torch.tensor([ids[:at]]), torch.zeros(1, vocab_size))[0, ids[at]].isinf() for at in steps)


@pytest.mark.parametrize("name", RULES)
def test_a_word_that_a_config_singles_out_enters_no_new_token(name):
    base = toys.tokenizer()
    rule = RULES[name](base.encode(" into"))
    new = learn("qwen", generation={name: rule})
    kept = new.convert_tokens_to_ids(base.tokenize(" into"))
    assert holding(new, " into") == set(kept)
    assert len(holding(unaware("qwen"), " into")) > 1
    assert getattr(swapped("qwen", new, **{name: rule}).generation_config, name) == RULES[name](kept)


@pytest.mark.parametrize("style", ["qwen", "gemma"])
@pytest.mark.parametrize("knows", [True, False])
def test_an_answer_is_blocked_after_the_swap_if_and_only_if_it_was_before(style, knows):
    base = toys.tokenizer(style)
    # Inside a macro, across a macro's end, a decision, and in none of the answers.
    phrases = (" would", " would like us", " into the parser", "BillingDispute", " argument")
    generation = {"bad_words_ids": [base.encode(words) for words in phrases[1:]]}
    new = learn(style, generation=generation) if knows else unaware(style)
    for words in phrases:
        bans = [base.encode(words)]
        after = swapped(style, new, bad_words_ids=bans).generation_config.bad_words_ids
        for answer in ANSWERS:
            ids = [new.bos_token_id, *new.encode(answer)]
            assert is_blocked(after, ids, len(new)) == is_blocked(bans, base.encode(answer), len(base)), words


def test_a_vocabulary_that_was_built_earlier_has_its_macros_suppressed_and_biased_with_their_word():
    base, new = toys.tokenizer(), unaware("qwen")
    (word,) = base.encode(" the")
    settings = {"suppress_tokens": [word], "begin_suppress_tokens": [word], "sequence_bias": {(word,): -2.0}}
    after = swapped("qwen", new, **settings).generation_config
    splits = [base.encode(new.decode([i])) for i in range(len(new))]
    holders = {i for i, ids in enumerate(splits) if word in ids}
    openers = {i for i in holders if splits[i][0] == word}
    assert set(after.suppress_tokens) == holders > openers == set(after.begin_suppress_tokens)
    assert sorted(after.sequence_bias) == [[[i], -2.0] for i in sorted(holders)]


@pytest.mark.parametrize("style", ["qwen", "gemma"])
@pytest.mark.parametrize("name", RULES)
def test_the_ids_of_part_of_a_character_name_the_same_bytes(style, name):
    base, new = toys.tokenizer(style), unaware(style)
    ids = base.encode("中")[:2]
    model = swapped(style, new, **{name: RULES[name](ids)})
    assert getattr(model.generation_config, name) == RULES[name](new.convert_tokens_to_ids(base.tokenize("中")[:2]))


def test_a_list_of_single_ids_is_not_read_as_one_text():
    base, new = toys.tokenizer(), unaware("qwen")
    letters = ["t", "h", "e"]
    model = swapped("qwen", new, stop_token_ids=base.convert_tokens_to_ids(letters))
    assert new.convert_ids_to_tokens(model.generation_config.stop_token_ids) == letters


def test_undoing_a_swap_restores_the_bans_as_they_were():
    base, new = toys.tokenizer(), unaware("qwen")
    model = toys.model(base)
    model.generation_config.bad_words_ids = [base.encode(" would like")]
    model.generation_config.sequence_bias = [[base.encode(" would"), 1.0]]
    before = copy.deepcopy(model.generation_config)
    embeddings = [matrix.data.clone() for matrix in embedding_parameters(model)]
    resize_and_remap_embeddings(model, base, new)
    undo_swap(model, new.backend_tokenizer, base.backend_tokenizer, embeddings)
    assert model.generation_config == before


@pytest.fixture(scope="module")
def stranger():
    """A model whose vocabulary has the size of `unaware`'s, and other tokens."""
    return swapped("qwen", learn("qwen", exclude=["customer"]))


def trainer_with(tokenizer, **attributes):
    return SimpleNamespace(model=swapped("qwen", tokenizer), processing_class=tokenizer, **attributes)


@pytest.mark.parametrize(
    ("attribute", "held"),
    [
        ("ref_model", lambda model: model),
        ("teacher_model", torch.nn.DataParallel),
        ("teacher_models", lambda model: {None: model}),
        ("critics", lambda model: [len, model]),
    ],
)
def test_any_second_model_of_a_trainer_needs_the_same_vocabulary(attribute, held, stranger):
    new = unaware("qwen")
    assert stranger.config.vocab_size == len(new)
    check_other_models(trainer_with(new, **{attribute: held(swapped("qwen", new))}))
    for other in (stranger, toys.model(toys.tokenizer())):
        with pytest.raises(VocabXError, match="has another vocabulary"):
            check_other_models(trainer_with(new, **{attribute: held(other)}))


def test_a_model_that_is_given_no_ids_of_ours_may_have_any_vocabulary(stranger):
    new, own = unaware("qwen"), toys.tokenizer()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    others = {"reward_funcs": [stranger], "teacher_model": stranger}
    others["encoder"] = AutoModel.from_config(AutoConfig.for_model("vit", **sizes))
    check_other_models(trainer_with(new, reward_processing_classes=[own], teacher_tokenizer=own, **others))
    with pytest.raises(VocabXError, match="teacher_model"):
        check_other_models(trainer_with(new, reward_processing_classes=[own], teacher_tokenizer=None, **others))


def test_a_control_may_have_its_base_as_a_teacher_and_no_adapted_model(stranger):
    control = learn("qwen", method="none")
    check_other_models(trainer_with(control, teacher_model=toys.model(toys.tokenizer())))
    with pytest.raises(VocabXError, match="has another vocabulary"):
        check_other_models(trainer_with(control, teacher_model=stranger))
