"""The Modelfile for `ollama create`. Without its TEMPLATE, Ollama swaps the chat template for one of its own."""

import hashlib
import json
from typing import Any

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import warn

NAME = "Modelfile"
# Earlier releases read these with a tokenizer of their own, which gives other ids.
_OLDEST_OLLAMA = dict.fromkeys(("qwen3", "qwen35", "qwen35moe", "gemma3", "gemma4"), "0.30.0")
# What transformers samples with where a generation config names no value.
_SAMPLING_DEFAULTS = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0}
_MARK = "VocabXMessage"


def render(file_name: str, architecture: str, tokenizer: FastTokenizer, generation_config: Any, adds_bos: bool) -> str:
    lines = [f"FROM ./{file_name}"]
    if architecture in _OLDEST_OLLAMA:
        lines.append(f"REQUIRES {_OLDEST_OLLAMA[architecture]}")
        warn(f"In Ollama, this needs release {_OLDEST_OLLAMA[architecture]} or later. Earlier ones give wrong ids.")
    if not tokenizer.chat_template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif template := go_template(Renderer(tokenizer), tokenizer.bos_token if adds_bos else ""):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        warn("The chat template has no form that Ollama reads. Render prompts yourself, and send them with raw=true.")
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in sampling(generation_config).items()]
    body = "\n".join(lines) + "\n"
    return _heading(body) + body


def sampling(generation_config: Any) -> dict[str, float]:
    """The folder's way of decoding, by Ollama's names. Left unset, Ollama and llama.cpp sample with their own."""
    settings: dict[str, float] = {"temperature": 0}
    if generation_config.do_sample:
        for name, default in _SAMPLING_DEFAULTS.items():
            value = getattr(generation_config, name)
            settings[name] = default if value is None else value
    # Ollama's default penalises the repeats that structured answers are made of.
    return settings | {"repeat_penalty": 1}


def is_unedited(text: str) -> bool:
    """Whether a Modelfile is as `render` gave it, so that nothing is lost by replacing it."""
    return text.startswith(_heading(text.partition("\n")[2]))


def _heading(body: str) -> str:
    return f"# Written by `vocabx export` ({hashlib.sha256(body.encode()).hexdigest()[:8]}).\n"


def go_template(renderer: Renderer, bos: str) -> str | None:
    """The chat template in Go's syntax, from the text that it puts around messages. It has no tools.

    None if that text is not the same from turn to turn.
    """

    def around(*roles: str) -> list[str]:
        try:
            text = renderer.apply([{"role": role, "content": _MARK} for role in roles], True)
        except VocabXError:  # Some templates take no system message, or only one turn.
            return []
        return text.removeprefix(bos).split(_MARK)

    alone, with_system = around("user"), around("system", "user")
    turns = around("user", "assistant", "user", "assistant", "user")
    if len(alone) != 2 or turns != [alone[0], *turns[1:3] * 2, alone[1]]:
        return None
    opening, after_user, after_answer, closing = map(_quoted, (*turns[:3], alone[1]))
    if with_system[2:] == alone[1:]:
        before, after = map(_quoted, with_system[:2])
        opening = _actions("if .System", before, ".System", after, "else", opening, "end")
    elif with_system:
        return None
    else:
        opening = _actions(opening)
    is_last = "eq (len (slice $.Messages $i)) 1"
    user = _actions('if eq .Role "user"', ".Content", f"if {is_last}", closing, "else", after_user, "end")
    answer = _actions('else if eq .Role "assistant"', ".Content", f"if not ({is_last})", after_answer, "end")
    return opening + _actions("range $i, $_ := .Messages") + user + answer + _actions("end", "end")


def _actions(*actions: str) -> str:
    return "".join(f"{{{{ {action} }}}}" for action in actions)


def _quoted(text: str) -> str:
    """A Go string with no quote inside it, since three would end the Modelfile's own string."""
    return '"' + r"\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')) + '"'
