"""Fold a base's pre-tokenizers into one regex, since any that ran after ours would cut the macros up."""

from __future__ import annotations

from functools import cache
from typing import Any

from tokenizers import Regex, pre_tokenizers

from vocabx_hf.errors import VocabXError
from vocabx_hf.tokenizer.patterns import escape
from vocabx_hf.tokenizer.probes import probe_texts

_BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BYTE_LEVEL_AFTER_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"

# DeepSeek cuts out digits, then Han and kana, and then words. Folded, no word may cross the first two's edges.
_CJK = "\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff"
_MARK_AND_WORD = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
_DEEPSEEK = [
    r"\p{N}{1,3}",
    f"[{_CJK}]+",
    _MARK_AND_WORD + "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_LETTER = rf"(?![{_CJK}])[\p{{L}}\p{{M}}]"
_CJK_LETTER = rf"(?=[{_CJK}])[\p{{L}}\p{{M}}]"
_CJK_UNASSIGNED = "[\u3040\u3097\u3098]"
_DEEPSEEK_FOLDED = (
    rf"\p{{N}}{{1,3}}|{_CJK_UNASSIGNED}?(?:{_CJK_LETTER})+|(?:(?=[{_CJK}])[\p{{P}}\p{{S}}])+"
    rf"|(?:{_CJK_UNASSIGNED}(?!{_CJK_LETTER}))+|{_MARK_AND_WORD}|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?(?:{_LETTER})+"
    rf"| ?(?:(?![{_CJK}])[\p{{P}}\p{{S}}])+[\r\n]*|\s*[\r\n]+|\s+(?![^\s\p{{N}}{_CJK}])|\s+"
    rf"|(?:[^\s\p{{L}}\p{{M}}\p{{N}}\p{{P}}\p{{S}}{_CJK}](?!{_LETTER}))+"
)


def sentencepiece_pattern(added: list[str]) -> str:
    """SentencePiece vocabularies come with no pattern; their tokens keep letters apart from other characters.

    Runs of newlines and of tabs are taken as the added tokens for them took them: the longest first.
    """
    newlines, tabs = (max((len(run) for run in added if not run.strip(space)), default=31) for space in "\n\t")
    runs = rf"\n{{1,{newlines}}}|\t{{1,{tabs}}}"
    return runs + r"| *\p{L}[\p{L}\p{M}]*| *(?:[^ \p{L}\n\t]|(?<=>) (?=</))+| +"


def steps_of(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """The steps of a component of tokenizer.json, with every `Sequence` opened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for member in component[key] for step in steps_of(member, key)]


def fold(steps: list[dict[str, Any]]) -> str:
    """One pattern that splits text as a byte-level base's steps do."""
    patterns = [pattern for step in steps if (pattern := _pattern(step))]
    if len(patterns) == 2 and patterns[0] in (r"\p{N}", r"\p{N}+") and patterns[1] == _BYTE_LEVEL:
        folded = f"{patterns[0]}|{_BYTE_LEVEL_AFTER_DIGITS}"
    elif patterns == _DEEPSEEK:
        folded = _DEEPSEEK_FOLDED
    else:
        folded = "|".join(patterns)
    if not patterns or any(_split([folded], text) != _split(patterns, text) for text in probe_texts(300)):
        raise _unsupported("its pre-tokenizers do not fold into one word pattern")
    return folded


def _pattern(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel":
        if step["add_prefix_space"]:
            raise _unsupported("it is set to add_prefix_space (load it with add_prefix_space=False)")
        return _BYTE_LEVEL if step.get("use_regex", True) else ""
    if step["type"] == "Digits":
        return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (
        ("Isolated", False),
        ("Removed", True),
    ):
        return step["pattern"].get("Regex") or escape(step["pattern"]["String"])
    raise _unsupported(f"its {step['type']} pre-tokenizer would cut macros up")


def _split(patterns: list[str], text: str) -> list[str]:
    pieces = [text]
    for pattern in patterns:
        pieces = [part for piece in pieces for part, _ in _splitter(pattern).pre_tokenize_str(piece)]
    return pieces


@cache
def _splitter(pattern: str) -> pre_tokenizers.Split:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _unsupported(cause: str) -> VocabXError:
    return VocabXError(
        f"This tokenizer cannot be adapted: {cause}. Qwen, Llama, Gemma, DeepSeek, SmolLM and GPT-2 tokenizers can."
    )
