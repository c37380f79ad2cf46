"""The invariants that a tokenizer alone can be held to. Each check yields the errors that it finds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tokenizers import Encoding, Tokenizer

from vocabx_hf.hints import FastTokenizer
from vocabx_hf.report import visible
from vocabx_hf.tokenizer.manifest import fingerprint, keeps_prefix, manifest_of
from vocabx_hf.tokenizer.probes import probe_texts

_N_SAMPLED_TOKENS = 500


def sample_texts(tokenizer: FastTokenizer) -> list[str]:
    """Generated texts, every byte that UTF-8 uses, and a spread of the tokenizer's own tokens, the last most."""
    vocab_size = len(tokenizer)
    ids = {
        *range(0, vocab_size, vocab_size // _N_SAMPLED_TOKENS + 1),
        *range(max(vocab_size - _N_SAMPLED_TOKENS, 0), vocab_size),
    }
    own = [tokenizer.decode([i]) for i in sorted(ids - tokenizer.added_tokens_decoder.keys())]
    codes = [*range(0x800), *range(0x800, 0xD000, 0x800), *range(0xD000, 0x110000, 0x1000)]
    return [*probe_texts(200), *own, "".join(own), "".join(map(chr, codes))]


def round_trip(tokenizer: FastTokenizer) -> Iterator[str]:
    normaliser = tokenizer.backend_tokenizer.normalizer
    for text in sample_texts(tokenizer):
        decoded = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        normal = normaliser.normalize_str(text) if normaliser else text
        # A SentencePiece base writes a space as `▁`, and may add one at the start or drop it.
        plain = normal.replace("▁", " ")
        if decoded not in (text, normal, plain, plain.removeprefix(" ")):
            yield f"{visible(text[:40])} decodes as {visible(decoded[:40])}"


def base_tokens(tokenizer: FastTokenizer) -> Iterator[str]:
    for text, tokens in manifest_of(tokenizer)["base_tokens"]:
        if tokenizer.tokenize(text) != tokens:
            yield f"{visible(text)} no longer gets the base's tokens"


def prompt_prefix(tokenizer: FastTokenizer) -> Iterator[str]:
    for prompt, whole in manifest_of(tokenizer)["prefixes"]:
        if not keeps_prefix(tokenizer, prompt, whole):
            yield f"a token crosses the end of the prompt {visible(prompt[-40:])}"


def protected_values(tokenizer: FastTokenizer) -> Iterator[str]:
    manifest = manifest_of(tokenizer)
    for kind, examples in (("decision", manifest["decisions"]), ("copy", manifest["copies"])):
        yield from filter(None, (value_error(tokenizer, kind, *example) for example in examples))


def value_error(tokenizer: FastTokenizer, kind: str, before: str, pretoken: str, after: str) -> str:
    start, end = len(before), len(before + pretoken)
    inside = [span for span in token_spans(tokenizer, before + pretoken + after) if span[0] < end and span[1] > start]
    if not inside or inside[0][0] < start or inside[-1][1] > end:
        return f"a token crosses the edge of the value after {visible(before)}"
    if kind == "decision" and len(inside) > 1:
        return f"the decision {visible(pretoken)} takes {len(inside)} tokens"
    return ""


def same_as_file(tokenizer: FastTokenizer, from_file: Tokenizer) -> Iterator[str]:
    from_file.no_padding()
    from_file.no_truncation()
    manifest = manifest_of(tokenizer)
    texts = sample_texts(tokenizer) + [whole for _, whole in manifest["prefixes"]]
    for text in texts + ["".join(example) for example in manifest["decisions"]]:
        if tokenizer.encode(text, verbose=False) != from_file.encode(text).ids:
            yield f"AutoTokenizer and tokenizer.json give different ids for {visible(text[:40])}"


def as_built(manifest: dict[str, Any], from_file: Tokenizer) -> Iterator[str]:
    if fingerprint(from_file, manifest["n_rows"]) != manifest["fingerprint"]:
        yield "the tokens, merges or patterns of tokenizer.json have changed since it was built"


def token_spans(tokenizer: FastTokenizer, text: str) -> list[tuple[int, int]]:
    return spans_of(tokenizer(text, add_special_tokens=False, verbose=False).encodings[0])[1]


def spans_of(encoding: Encoding) -> tuple[list[int], list[tuple[int, int]]]:
    """The ids, and their spans in characters. The spans leave no gaps, whatever the base trims."""
    offsets = encoding.offsets
    previous_ends = [0, *(end for _, end in offsets)]
    return encoding.ids, [(min(span[0], end), span[1]) for span, end in zip(offsets, previous_ends, strict=False)]


def split_text(tokenizer: FastTokenizer, text: str) -> list[str]:
    """A text cut where its tokens end. A token that ends inside a character shows as an empty string."""
    ends = [end for _, end in token_spans(tokenizer, text)]
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
