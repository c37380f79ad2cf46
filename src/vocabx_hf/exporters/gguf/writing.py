"""Write the GGUF file: settings, vocabulary, then the weights one at a time."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.exporters.gguf.families import Family
from vocabx_hf.exporters.gguf.modelfile import sampling
from vocabx_hf.exporters.gguf.splitting import Splitting
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import track, warn
from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE
from vocabx_hf.tokenizer.manifest import manifest_of

_Type = gguf.GGMLQuantizationType
_Kind = gguf.TokenType


def write_gguf(path: Path, family: Family, tokenizer: FastTokenizer, splitting: Splitting, dtype: str) -> None:
    with closing(gguf.GGUFWriter(path, family.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if fingerprint := manifest_of(tokenizer).get("fingerprint"):
            writer.add_string("vocabx.fingerprint", fingerprint)
        family.add_settings(writer)
        _add_sampling(writer, family.model.generation_config)
        _add_vocabulary(writer, tokenizer, splitting, family)
        _add_special_tokens(writer, tokenizer, splitting, family.model.generation_config)

        weights = [(name, weight, _type_of(name, weight.shape, dtype)) for name, weight in family.tensors()]
        for name, weight, kind in weights:
            shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight, kind in track(weights, "Writing the weights", len(weights)):
            values = family.converted(name, weight.detach().float()).contiguous().numpy()
            if not np.abs(values).max() <= np.finfo(np.float32 if kind == _Type.F32 else np.float16).max:
                raise VocabXError(
                    f"{name} holds values that are not finite in 16 bits. The training diverged: redo it."
                )
            writer.write_tensor_data(gguf.quantize(values, kind))


def _type_of(name: str, shape: Any, dtype: str) -> Any:
    """Norms, biases, convolutions and routers stay exact, and rows that do not divide into Q8_0's blocks stay F16."""
    if len(shape) == 1 or "conv1d" in name or "ffn_gate_inp" in name:
        return _Type.F32
    return _Type.Q8_0 if dtype == "q8_0" and shape[-1] % gguf.GGML_QUANT_SIZES[_Type.Q8_0][0] == 0 else _Type.F16


def _add_sampling(writer: Any, generation_config: Any) -> None:
    adders = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repeat_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, value in sampling(generation_config).items():
        adders[name](value)


def _add_vocabulary(writer: Any, tokenizer: FastTokenizer, splitting: Splitting, family: Family) -> None:
    vocabulary = splitting.vocabulary
    vocab_size = family.config.vocab_size
    tokens = {i: (f"[PAD{i}]", _Kind.UNUSED) for i in range(vocab_size)}  # A base may have spare embeddings.
    for token, i in vocabulary.vocab.items():
        is_byte = not vocabulary.byte_level and FALLBACK_BYTE.fullmatch(token)
        tokens[i] = token, _Kind.BYTE if is_byte else _Kind.NORMAL
    special = {token["id"] for token in vocabulary.spec["added_tokens"] if token["special"]}
    for text, i in {**splitting.literals, **vocabulary.added}.items():
        tokens[i] = text, _Kind.CONTROL if i in special and text not in family.shown_tokens else _Kind.USER_DEFINED
    # Gemma 3's text models have a token for images, and no embedding for it.
    texts, types = zip(*(tokens[i] for i in range(vocab_size)), strict=True)
    if len({text.partition("\0")[0] for text in texts}) < len(texts):
        raise VocabXError("Two tokens would be stored alike, and llama.cpp refuses that. Remove NULs from the data.")
    writer.add_tokenizer_model("gpt2" if vocabulary.byte_level else "gemma4")
    writer.add_tokenizer_pre(splitting.splitter.name)
    writer.add_token_list(texts)
    writer.add_token_types(types)
    # llama.cpp needs a list of merges, and GGUF has no empty lists.
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.spec["model"]["merges"]] or ["[NO] [MERGES]"])


def _add_special_tokens(writer: Any, tokenizer: FastTokenizer, splitting: Splitting, generation_config: Any) -> None:
    configured = generation_config.eos_token_id
    stops = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        stops.append(tokenizer.get_added_vocab().get(Renderer(tokenizer).end_of_turn.strip()))
        templates = tokenizer.chat_template
        if isinstance(templates, dict):
            templates = [{"name": name, "template": template} for name, template in templates.items()]
        writer.add_chat_template(templates)
    stops += configured if isinstance(configured, list) else [configured]
    stops = list(dict.fromkeys(i for i in stops if i is not None))
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, i in zip(slots, stops, strict=False):
        add(i)
    if left := stops[len(slots) :]:
        warn(f"GGUF names three tokens that end an answer, so not {tokenizer.convert_ids_to_tokens(left)}.")
    # Left unset, BOS is id 11 in llama.cpp, and a template would be given that token's text.
    writer.add_bos_token_id(next(i for i in (tokenizer.bos_token_id, *stops, 0) if i is not None))
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(splitting.adds_bos)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(False)
