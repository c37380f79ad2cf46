"""Find the strings that must not be spelt out by a vocabulary, however often they repeat.

Names, street addresses and other private prose are not found: docs/publishing.md says what still shows.
"""

import regex

# In JSON text, a string may follow an escaped line break, and an address may hold escaped letters.
_AFTER_ESCAPE = r"(?<=\\[nrt])"
_EMAIL = r"(?<![\w.+%'\\-])(?:(?!%40)[\w.+%'\\-])++(?:@|%40)[\w\\-]++(?:\.[\w\\-]++)++"
_KNOWN_CREDENTIAL = (
    rf"(?:(?<![A-Za-z0-9])|{_AFTER_ESCAPE})(?:"
    r"(?:sk|pk|rk)[-_][\w-]{16,}+|(?:hf|gh[pousr]|npm|gsk|whsec)_[A-Za-z0-9]{16,}+"
    r"|(?:github_pat_|glpat-|xox[abeprs]-|pypi-|AIza|ya29\.)[\w-]{10,}+|A[KS]IA[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+|Bearer [\w.~+/=-]{16,}+)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^-]|-(?!----)){0,20000}+"
    r"|(?<=://)[^\s/:@]{1,64}+:[^\s/@]{1,128}+(?=@)"
)
# Seven digits or more, joined by a phone's or a card's separators; ISO dates and decimals are let through.
_LONG_NUMBER = (
    r"(?<!\d[.-]?)(?!\d{4}-\d\d-\d\d(?![\d-])|(?:19|20)\d\d-(?:19|20)\d\d(?![\d-])|\d{1,3}\.\d++(?![.-]\d))"
    r"\+?\(?\d(?:(?:\.|[ ()/\u00a0\u2010-\u2013-]{0,3}+)\d){6,}+"
)
_KEY_CHARACTER = r"[A-Za-z0-9+/_-]"
_KEY_LIKE = (
    # Letters and digits that take turns, or a long run that changes case too often to be words.
    rf"(?<!{_KEY_CHARACTER})(?={_KEY_CHARACTER}{{16}})"
    rf"(?=(?>{_KEY_CHARACTER}{{0,64}}?(?:[A-Za-z]\d|\d[A-Za-z])){{3}}"
    rf"|(?>{_KEY_CHARACTER}{{0,64}}?[a-z][A-Z][a-z]?[A-Z]){{3}})"
    rf"{_KEY_CHARACTER}++=*+"
    r"|(?i:password|passwd|secret|api[_-]?key|access[_-]?token)\w{0,20}+"
    r"\\?[\"']? ?[:=] ?\\?[\"']?\K[^\s\"',;]{6,}+"
)

_ALWAYS = regex.compile(f"{_EMAIL}|{_KNOWN_CREDENTIAL}")
# Each match of `_ALWAYS` holds one of these, and looking for them is much quicker.
_HINTS = (
    "@", "%40", "k-", "k_", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "whsec_", "github_pat_", "glpat-", "xox",
    "pypi-", "AIza", "ya29.", "AKIA", "ASIA", "eyJ", "Bearer ", "-----BEGIN ",
)  # fmt: skip
_PATTERNS = {
    "max": _ALWAYS,
    "safe": regex.compile(f"{_EMAIL}|{_KNOWN_CREDENTIAL}|{_KEY_LIKE}|{_LONG_NUMBER}"),
}


def private_spans(text: str, preset: str) -> list[tuple[int, int]]:
    """(start, end) of each private string, in order.

    >>> private_spans("Write to jo@example.org.", "max")
    [(9, 23)]
    """
    if preset == "max" and not any(hint in text for hint in _HINTS):
        return []
    return [match.span() for match in _PATTERNS[preset].finditer(text)]
