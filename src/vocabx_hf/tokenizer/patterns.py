"""Parts of the tokenizer's regular expressions.

Each is written once for three engines: Oniguruma in `tokenizers`, JavaScript, and `regex` here. A space is
always a literal space, so that a base that writes it `▁` needs only a replacement.
"""

from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

START = r"(?<![\s\S])"
END = r"(?![\s\S])"
# The letters of Thai, Lao, Myanmar, Khmer, kana and Han. The engines share no names for scripts.
UNSPACED = (
    "[\u0e01-\u0e30\u0e40-\u0e46\u0e8c-\u0ea3\u0e81\u0e82\u0e84\u0e87\u0e88\u0e8a\u0ea5\u0ea7-\u0eb0"
    "\u0ec0-\u0ec4\u1000-\u102a\u1780-\u17b3\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff]"
)
NOT_BETWEEN_DIGITS = r"(?!(?<=\p{N})\p{N})"
NEVER = r"[^\s\S]"
# Tried before a word pattern, this has it take those scripts a character at a time.
BY_CHARACTER = (
    rf"{UNSPACED}\p{{M}}*|[^\r\n\p{{L}}\p{{N}}]?(?:(?!{UNSPACED})\p{{L}}){{1,64}}(?={UNSPACED})"
    rf"|[^\r\n\p{{L}}\p{{N}}](?={UNSPACED})"
)
MAX_MACRO_BYTES = 256
_MAX_BRANCHES = 12

_ESCAPES = {ord(character): "\\" + character for character in r"\.^$|?*+()[]{}"} | {
    code: f"\\x{code:02x}" for code in (*range(32), 127)
}


def boundary(splits_words: bool, by_character: bool = False) -> str:
    """Matches, with no width, where a macro may start or end.

    That is never inside a word or a number, before a combining mark, between a space and the word or mark that it
    leads, or inside a run of spaces. `by_character` adds the places between digits, and around a character of a
    script without spaces. `splits_words` adds those too, and the places after a capital and inside camelCase.
    """
    in_word, after_space = r"(?<=[\p{L}\p{M}])\p{L}", r"(?<= )(?:[^\s \p{N}]|  )"
    if not (splits_words or by_character):
        return rf"(?!{in_word}|\p{{M}}|(?<=\p{{N}})\p{{N}}|{after_space})"
    at_capital = r"\p{Ll}\p{Lu}|\p{Lu}[\s\S]|" if splits_words else ""
    in_word += rf"(?<!{at_capital}{UNSPACED}[\s\S])"
    return rf"(?!(?:{in_word}|{after_space})(?<!{UNSPACED})|\p{{M}})"


def escape(text: str) -> str:
    return text.translate(_ESCAPES)


def trie(strings: Iterable[str]) -> str:
    """A pattern that tries the strings longest first and reads each shared prefix once.

    >>> trie(["ab", "abc", "ad"])
    'a(?:b(?:c|)|d)'
    """
    ordered = sorted(set(strings))
    return _factor(ordered) if ordered else NEVER


def _factor(ordered: list[str]) -> str:
    prefix = commonprefix([ordered[0], ordered[-1]])
    if len(ordered) == 1:
        return escape(prefix)
    tails = [text[len(prefix) :] for text in ordered]
    groups = [list(group) for first, group in groupby(tails, lambda tail: tail[:1]) if first]
    return f"{escape(prefix)}(?:{_branches(groups)}{'' if tails[0] else '|'})"


def _branches(groups: list[list[str]]) -> str:
    """The engine tries branches in turn. So the fullest goes first, and a large alphabet is narrowed by ranges."""
    wide = [group for group in groups if not group[0][0].isascii()]
    if len(wide) <= _MAX_BRANCHES:
        return "|".join(map(_factor, sorted(groups, key=len, reverse=True)))
    size = -(-len(wide) // 4)
    parts = [wide[at : at + size] for at in range(0, len(wide), size)]
    ranges = [f"(?=[{part[0][0][0]}-{part[-1][0][0]}])(?:{_branches(part)})" for part in parts]
    return "|".join(filter(None, [*ranges, _branches(groups[: -len(wide)])]))
