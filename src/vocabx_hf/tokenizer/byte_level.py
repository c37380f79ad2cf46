"""How tokenizer.json writes a token: a character for each byte, or the text itself with `▁` for a space."""

from contextlib import suppress

import regex
from tokenizers import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTER_OF_BYTE = {byte: byte for byte in _PRINTABLE} | {
    byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}
FALLBACK_BYTE = regex.compile(r"<0x[0-9A-F]{2}>")


def byte_tokens(byte_level: bool) -> list[str]:
    return [chr(_CHARACTER_OF_BYTE[byte]) if byte_level else f"<0x{byte:02X}>" for byte in range(256)]


def to_token_string(text: str, byte_level: bool) -> str:
    """
    >>> to_token_string(" é", True), to_token_string(" é", False)
    ('ĠÃ©', '▁é')
    """
    if byte_level:
        return text.encode().decode("latin-1").translate(_CHARACTER_OF_BYTE)
    return text.replace(" ", "▁")


def bytes_of_token(token: str, byte_level: bool) -> bytes:
    """The bytes of a token's text, which need not be whole characters."""
    if byte_level:
        return token.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
    return token.replace("▁", " ").encode()


def base_ids_of(base: Tokenizer, token: str, byte_level: bool) -> list[int]:
    """The base's ids for the text of a token that it lacks."""
    words = [token]
    if byte_level:
        with suppress(UnicodeDecodeError):  # Part of a character is no text to split into words.
            words = [word for word, _ in base.pre_tokenizer.pre_tokenize_str(bytes_of_token(token, True).decode())]
    return [piece.id for word in words for piece in base.model.tokenize(word)]


def base_ids_of_all(base: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """The base's ids for each token of `new`, in the order of its ids."""
    kept = base.get_vocab()
    byte_level = not getattr(base.model, "byte_fallback", False)
    new_ids = new.get_vocab()
    tokens = sorted(new_ids, key=new_ids.__getitem__)
    return [[kept[token]] if token in kept else base_ids_of(base, token, byte_level) for token in tokens]
