"""Find the strings that must not become tokens, however often they repeat.

Names are left to `names`. Street addresses and other private prose are not found: see docs/privacy.md.

The patterns are slow, so each is tried only where a quick search has found a hint. Every match holds one.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import regex

from vocabx_hf.corpus.documents import Span

_MAX_PEM = 20_000
# Each turn of a repeated group takes memory, so those repeats are bounded.
_ADDRESS = regex.compile(
    r"(?<![\w.+%'\\-])(?:[\w.+'\\-]++|%(?!40)){1,4096}+(?:@|%40)[\w\\-]++(?:\.[\w\\-]++){1,4096}+"
    r"|(?<=://)[^\s/:@]{0,64}+:[^\s/@]{1,128}+(?=@)"
)

_PREFIXES = (
    r"[spr]k[-_](?=[\w-]{16}|test_|live_|prod_)|hf_|api_org_|gh[pousr]_|github_pat_|npm_|gsk_|xai-|pplx-|r8_|whsec_|pypi-|rubygems_|CLOJARS_|xkeysib-"
    r"|gl(?:pat|cbt|dt|ffct|ft|imt|agent|oas|ptt|rt|soat)-|GR1348941|gl(?:c|sa)_|xox[a-z][-.]|xapp-|shp(?:at|ca|pa|ss)_"
    r"|AIza|ya29\.|GOCSPX-|LTAI|ABSK|bedrock-api-key-|AKCp|cmVmd|EZ[AT]K|EAA[ACM]|sq0(?:atp|csp)-|SG\.|FLW(?:SEC|PUB)K"
    r"|do[opr]_v1_|dp\.(?:pt|st|ct|sa)\.|dt0c01\.|duffel_(?:test|live)_|shippo_(?:test|live)_|fo1_|fm[12][ar]?_|fio-u-"
    r"|HRKU-|lin_api_|ntn_|p8e-|pnu_|PMAK-|pscale_(?:tkn|oauth|pw)_|rdme_|sgp_|sm_[aps]at_|sntry[su]_|s-s4t2|tk-us-|tfp_|dnkey-"
    r"|hv[bs]\.|sha256~|ops_eyJ|AGE-SECRET-KEY-|ZXlK|dckr_pat_|hooks\.slack\.com/"
)
# In JSON text, a string may follow an escaped line break.
_KNOWN_CREDENTIAL = (
    rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:(?:{_PREFIXES})(?=[\w+/-]{{10}}|[\w.+/=-]{{24}})[\w.+/=~-]*[\w=]"
    r"|(?:A[KSB]IA|ACCA|A3T[A-Z0-9])[A-Z0-9]{16}|A3-[A-Z0-9-]{36,}+|API-[A-Z0-9]{26}|(?:AC|SK|dapi|pul-)[0-9a-fA-F]{32,}+"
    r"|ico-[A-Za-z0-9]{32}|4b1d[A-Za-z0-9]{38}|pat\w{14}\.[0-9a-f]{64}|v1\.0-[0-9a-f-]{100,}+"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+|eyJ\w{60,}+|[MNO][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}+"
    r"|[ps]at\.[\w-]{22}\.\w{24}\.\w{20}|\w{14}\.atlasv1\.[\w=-]++|\w{36}_mmk|[\w~.]{3}\dQ~[\w~.-]{31,}+)"
)
_KEY_CHARACTER = r"[A-Za-z0-9+/_=-]"
# Letters and digits that take turns, a run that changes case too often to be words, or one with too few vowels.
_KEY_LIKE = (
    rf"(?<!{_KEY_CHARACTER})(?={_KEY_CHARACTER}{{16}})"
    rf"(?=(?>{_KEY_CHARACTER}{{0,64}}?(?:[A-Za-z]\d|\d[A-Za-z])){{3}}"
    rf"|(?>{_KEY_CHARACTER}{{0,64}}?[a-z][A-Z][a-z]?[A-Z]){{3}}"
    r"|(?=[A-Za-z\d]{24})(?i:(?>[a-z\d]{0,64}?[b-df-hj-np-tv-xz\d]{5}){2}))"
    rf"{_KEY_CHARACTER}++"
)
_KNOWN_CREDENTIALS = regex.compile(_KNOWN_CREDENTIAL, regex.ASCII)
_KEYS = regex.compile(_KEY_LIKE)
_RUN_MASK = bytes(bool(re.fullmatch(r"[A-Za-z0-9+/_.=~-]", chr(byte))) for byte in range(256))
_SHORTEST_RUN = b"\1" * 16

# These are matched from the word that announces them.
_ANNOUNCED = regex.compile(
    rf"-----BEGIN[ A-Z0-9_-]{{0,40}}PRIVATE KEY(?: BLOCK)?-----(?:[^-]|-(?!----)){{0,{_MAX_PEM}}}+"
    r"|(?i:bearer) {1,4}[\w.~+/=-]{16,}+"
    r"""|(?i:authorization)[\\"'*`\]]{0,4} {0,4}[:=,][ \\"'*`]{0,8}"""
    r"""(?i:basic|bearer|token|api-?key) {1,4}\K[\w.~+/=:-]{4,}+"""
    r"""|curl [^\n]{0,400}?(?<= )(?:-u|--user)[ =]{0,4}\\?["']?\K[^\s"':]*+:[^\s"']*+"""
)
_ANNOUNCEMENTS = (b"-----begin", b"bearer", b"authorization", b"curl ")

_PASSWORD = r"pass(?:w(?:or)?d|wort|phrase|code|e(?<=mot de passe))|pwd|senha|contrase[nñ]a|пароль|密码|密碼|パスワード"
_KEY = (
    r"key(?<=(?:api|access|secret|private|client|consumer|account|auth|licen[cs]e|subscription|signing|encryption"
    r"|master|service|app|session|ssh|admin|priv|db|database)[ _.-]?key)"
    r"|token(?<=(?:access|auth|api|refresh|session|bearer|security|private|secret|bot|oauth)[ _.-]?token)"
)
_MARKUP = r"""[\\"'*`\])]{0,4}+"""
# What stands between a label and its value, in settings, code, tables and markup.
_ASSIGNS = (
    rf"""(?:{_MARKUP}[ \t]{{0,40}}+(?:[:=]{{1,3}}>?|->|[>|：]|\((?=\\?["'])| - |(?<=\t))"""
    r"""|\\?["'],?\s{0,40}+\\?["']?value\\?["']? ?[:=])"""
    r"(?:[*`]{1,2}+(?=\s))?+(?:\s|\\[nrt]){0,80}+(?:- |<!\[CDATA\[)?+"
)
_IS = (
    rf"{_MARKUP}(?: (?:for|of|to|on)(?: [\w'.@-]{{1,30}}+){{1,4}}?)?"
    r" (?:is|was|to|é|es|ist|est)(?: now| still)?+:? {1,4}+"
)


def _value(shortest: int) -> str:
    """All of a list or a quoted string, or else one word."""
    return (
        r"""(?:\[\s{0,80}+\\?["']\K[^\]]{1,2000}+"""
        rf"""|\\?(?P<quote>["'`])\K(?:(?!\\?(?P=quote))[^\n]){{{shortest},200}}+"""
        rf"""|\K(?!(?:null|none|true|false)\b|\{{\\?["'])(?:(?!</|\\["nr])[^\s"]){{{shortest},200}}+)"""
    )


_LABELLED = regex.compile(
    rf"(?:{_PASSWORD}|{_KEY}|secret|credential)[\w-]{{0,20}}+{_ASSIGNS}{_value(4)}"
    rf"|(?:{_PASSWORD}|{_KEY}|secret|token)s?(?:{_IS}|[是为]\s?){_value(4)}"
    rf"|(?<=--(?:[a-z]{{1,20}}-)?)(?:{_PASSWORD}|{_KEY}|secret|token) {_value(4)}"
    rf"|(?:{_PASSWORD}|{_KEY}) (?=\S{{0,40}}\d|\\?[\"'`]){_value(6)}"
    rf"|(?<![a-z](?<!db|database|key))(?:pass|auth){_ASSIGNS}{_value(6)}"
    # These words also name harmless things, so they count only in a URL, or before a long word that is not code.
    r"|(?<=[?&;](?:\w{1,20}[_-])?)(?:key|token|auth|sig|signature)=\K[^\s&\"'<\\]{4,}+"
    rf"|(?:token|key){_ASSIGNS}\\?[\"'`]?\K(?:(?<=token\W{{1,12}})[\w+/=-]{{8,}}+|[a-z\d+/=-]{{12,}}+)(?![(\[_]|\.\w)",
    regex.IGNORECASE,
)
_LABELS = (
    b"pass",
    b"pwd",
    b"secret",
    b"key",
    b"token",
    b"credential",
    b"auth",
    b"sig=",
    b"signature=",
    b"senha",
    b"contrase",
)
_OTHER_LABELS = ("пароль", "Пароль", "密码", "密碼", "パスワード")

# Seven digits or more, joined by a phone's or a card's separators. These are let through: ISO dates, spans of years,
# decimals, and ids like 1-10015132-11, which no phone or card number is grouped as.
_LONG_NUMBER = regex.compile(
    r"(?<!\d[.-]?)(?!\d{4}-\d\d-\d\d(?![\d-])|(?:19|20)\d\d-(?:19|20)\d\d(?![\d-])|\d{1,3}\.\d++(?![.-]\d)"
    r"|(?<!\+)[1-9]-\d{5,8}-\d{1,3}(?!-?\d))"
    r"\+?\(?\d(?:(?:\.|[ ()/\u00a0\u2010-\u2013-]{0,3}+)\d){6,4096}+"
)
_MANY_DIGITS = re.compile(r"\d(?:\D{0,3}\d){6,4096}")
_BYTE = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_HEX = "[0-9A-Fa-f]"
_NETWORK_ADDRESS = regex.compile(
    rf"(?<!\d\.?){_BYTE}(?:\.{_BYTE}){{3}}(?!\.?\d)"
    rf"|(?:(?<![^\W_])|(?<=\\[nrt]))(?:{_HEX}{{2}}(?:[:-]{_HEX}{{2}}){{5,7}}|{_HEX}{{4}}(?:\.{_HEX}{{4}}){{2}}"
    rf"|{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|(?=[\w:]*\d){_HEX}{{4}}(?::{_HEX}{{1,4}}){{0,6}}:(?::{_HEX}{{1,4}}){{1,6}})(?!\w)"
)
# A pattern that starts with a literal is searched for far more quickly than one with alternatives.
_NETWORK_HINTS = [
    re.compile(hint)
    for hint in (
        rf"\.(?:\d{{1,3}}\.\d{{1,3}}\.\d|{_HEX}{{4}}\.{_HEX})",
        rf":{_HEX}{{0,4}}:{_HEX}",
        rf"-{_HEX}{{2}}-{_HEX}{{2}}-",
    )
]
_LONGEST_NETWORK_ADDRESS = 48


def private_spans(text: str, strict: bool) -> list[Span]:
    """(start, end) of each private string, in order. `strict` adds what may only look private (docs/privacy.md).

    >>> private_spans("Write to jo@example.org.", strict=False)
    [(9, 23)]
    """
    plain = text.encode("latin-1", "replace").lower()
    spans = _within(_ADDRESS, text, _lines(plain, (b"@", b"%40")))
    for start, end in _runs(plain):
        spans += [(start + left, start + right) for left, right in _keys_in(text[start:end], strict)]
    spans += _from(_ANNOUNCED, text, _places(plain, _ANNOUNCEMENTS))
    if strict:
        spans += _from(_LABELLED, text, _places(plain, _LABELS))
        if not text.isascii():
            spans += _from(_LABELLED, text, _places(text, _OTHER_LABELS))
        spans += _within(_LONG_NUMBER, text, [(max(m.start() - 2, 0), m.end()) for m in _MANY_DIGITS.finditer(text)])
        hints = (match.start() for hint in _NETWORK_HINTS for match in hint.finditer(text))
        reach = _LONGEST_NETWORK_ADDRESS
        spans += _within(_NETWORK_ADDRESS, text, _merged([(max(at - reach, 0), at + 2 * reach) for at in hints]))
    return _merged(spans)


def _within(pattern: regex.Pattern[str], text: str, windows: Iterable[Span]) -> list[Span]:
    return [match.span() for start, end in windows for match in pattern.finditer(text, start, end)]


def _from(pattern: regex.Pattern[str], text: str, places: Iterable[int]) -> list[Span]:
    return [match.span() for at in places if (match := pattern.match(text, at))]


def _places(text: Any, hints: Iterable[Any]) -> Iterator[int]:
    for hint in hints:
        at = text.find(hint)
        while at >= 0:
            yield at
            at = text.find(hint, at + 1)


def _lines(plain: bytes, hints: Iterable[bytes]) -> Iterator[Span]:
    end = 0
    for at in sorted(_places(plain, hints)):
        if at >= end:
            start = max(plain.rfind(b"\n", end, at), end)
            end = plain.find(b"\n", at) + 1 or len(plain)
            yield start, end


def _runs(plain: bytes) -> Iterator[Span]:
    """The stretches of a key's characters that are long enough to be one, each with the character before it."""
    mask, end = plain.translate(_RUN_MASK) + b"\0", 0
    while (start := mask.find(_SHORTEST_RUN, end)) >= 0:
        end = mask.find(b"\0", start)
        yield max(start - 1, 0), end


@lru_cache(maxsize=4096)  # Most runs are long names, which repeat.
def _keys_in(run: str, strict: bool) -> list[Span]:
    patterns = (_KNOWN_CREDENTIALS, _KEYS) if strict else (_KNOWN_CREDENTIALS,)
    return [match.span() for pattern in patterns for match in pattern.finditer(run)]


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
