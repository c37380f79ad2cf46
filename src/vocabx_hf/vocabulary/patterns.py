"""Pieces of the tokenizer's regular expressions.

Each is written once for three engines: Oniguruma in `tokenizers`, JavaScript, and `regex` here. A space is
always a literal space, so that a base that spells it `▁` needs only a replacement.
"""

from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

START = r"(?<![\s\S])"
END = r"(?![\s\S])"
NEVER = r"[^\s\S]"

_ESCAPES = {ord(character): "\\" + character for character in r"\.^$|?*+()[]{}"} | {
    code: f"\\x{code:02x}" for code in (*range(32), 127)
}


def boundary(within_numbers: bool) -> str:
    """Matches, with no width, where a macro may start or end.

    That is never inside a word, before a combining mark, between a space and the word or mark that it leads,
    or inside a run of spaces; and between digits only if `within_numbers`.
    """
    digits = "" if within_numbers else r"|(?<=\p{N})\p{N}"
    return rf"(?!(?<=[\p{{L}}\p{{M}}])\p{{L}}|\p{{M}}{digits}|(?<= )(?:[^\s \p{{N}}]|  ))"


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
    # The engine tries branches in turn, so the fullest goes first.
    branches = [_factor(group) for group in sorted(groups, key=len, reverse=True)]
    return f"{escape(prefix)}(?:{'|'.join(branches)}{'' if tails[0] else '|'})"
