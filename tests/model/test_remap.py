import pytest
import torch
import toys
from transformers import AutoModelForCausalLM, AutoTokenizer

from vocabx_hf import VocabXError, VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.byte_level import base_ids_of_all


@pytest.fixture
def base():
    return toys.tokenizer("smol")


@pytest.fixture
def new(base):
    return VocabXTokenizerTrainer(base, vocab_size=768).train_from_iterator(toys.tickets())


def kept_ids(base, new):
    old, now = base.get_vocab(), new.get_vocab()
    return zip(*((old[token], now[token]) for token in old.keys() & now.keys()), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tied", [True, False])
def test_kept_rows_stay_bit_equal_through_saving(base, new, tied, dtype, tmp_path):
    model = toys.model(base, tie_word_embeddings=tied).to(dtype)
    before = [table.weight.clone() for table in (model.get_input_embeddings(), model.lm_head)]
    assert resize_and_remap_embeddings(model, base, new) is model
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    old_ids, new_ids = map(list, kept_ids(base, new))
    for rows, table in zip(before, (loaded.get_input_embeddings(), loaded.lm_head), strict=True):
        assert torch.equal(table.weight[new_ids], rows[old_ids])
        assert table.weight.isfinite().all()
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied


def test_a_new_row_leans_on_its_last_piece_for_input_and_its_first_for_output(base, new):
    model = toys.model(base, tie_word_embeddings=False)
    pieces = base.encode("BillingDispute")
    inputs, outputs = model.get_input_embeddings().weight[pieces], model.lm_head.weight[pieces]
    resize_and_remap_embeddings(model, base, new)
    (token,) = new.encode("BillingDispute")
    weights = 0.5 ** torch.arange(len(pieces))
    weights /= weights.sum()
    torch.testing.assert_close(model.lm_head.weight[token], weights @ outputs)
    torch.testing.assert_close(model.get_input_embeddings().weight[token], weights.flip(0) @ inputs)


def test_generation_settings_and_padding_follow_their_tokens(base, new):
    model = toys.model(base)
    in_use = {i for ids in base_ids_of_all(base.backend_tokenizer, new.backend_tokenizer) for i in ids}
    pruned = min(set(range(len(base))) - in_use)
    model.generation_config.suppress_tokens = [base.bos_token_id, pruned]
    model.generation_config.bad_words_ids = [base.encode("BillingDispute")]
    model.generation_config.sequence_bias = [[base.encode("BillingDispute"), -1.0]]
    resize_and_remap_embeddings(model, base, new)
    assert model.generation_config.suppress_tokens == [new.bos_token_id]
    # The word is one token now, and the model can still write it in its old pieces.
    spellings = [new.convert_tokens_to_ids(base.tokenize("BillingDispute")), new.encode("BillingDispute")]
    assert model.generation_config.bad_words_ids == spellings
    assert model.generation_config.sequence_bias == [[ids, -1.0] for ids in spellings]
    assert model.get_input_embeddings().padding_idx == model.model.padding_idx == new.pad_token_id
    assert model.config.vocab_size == model.model.vocab_size == model.vocab_size == 768


def test_the_model_trains_even_if_an_old_output_is_still_held(base, new):
    model = toys.model(base)
    held = model(torch.tensor([[1, 2]])).logits
    resize_and_remap_embeddings(model, base, new)
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    assert model.lm_head.weight.grad.shape[0] == 768 != held.shape[-1]


def test_a_second_swap_is_refused_even_after_reloading(base, new, tmp_path):
    resize_and_remap_embeddings(toys.model(base), base, new).save_pretrained(tmp_path)
    with pytest.raises(VocabXError, match="swapped already"):
        resize_and_remap_embeddings(AutoModelForCausalLM.from_pretrained(tmp_path), base, new)


def test_a_built_tokenizer_can_be_reloaded_and_used_with_a_model_type_that_rebuilds_tokenizers(base, new, tmp_path):
    new.save_pretrained(tmp_path / "built")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "built")
    model = resize_and_remap_embeddings(toys.model(base, "qwen2"), base, loaded)
    loaded.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "whole")
    assert_valid(tmp_path / "whole")
    for use_fast in (True, False):
        for trusts in (True, False):
            again = AutoTokenizer.from_pretrained(tmp_path / "whole", use_fast=use_fast, trust_remote_code=trusts)
            assert len(again.encode('{"queue": "')) == 1


def test_a_refusal_leaves_the_model_as_it_was(base, new):
    pruned = next(i for token, i in base.get_vocab().items() if token not in new.get_vocab())
    model = toys.model(base, eos_token_id=[base.eos_token_id, pruned])
    before = model.config.to_dict()
    with pytest.raises(VocabXError, match=r"eos_token_id=.* model_config="):
        resize_and_remap_embeddings(model, base, new)
    assert model.config.to_dict() == before
    assert len(model.lm_head.weight) == len(base)


def test_the_wrong_base_is_refused(base, new):
    with pytest.raises(VocabXError, match="do not belong together"):
        resize_and_remap_embeddings(toys.model(base, vocab_size=9000), base, new)
    with pytest.raises(VocabXError, match="The order is"):
        resize_and_remap_embeddings(toys.model(base), new, base)
