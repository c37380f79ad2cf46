"""Which repeats of the text may become tokens: every admission rule, with its name and its evidence.

The guarantees have no switch, and most need no rule here. Private strings and the text across a forced boundary never
enter the lattice, and a macro has at most `MAX_MACRO_BYTES`. The others are in `keeps_guarantees`. The `RULES` are
judgements about accuracy, and `disabled_rules` switches each off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import regex

from vocabx_hf.options import VocabXConfig, check_choice
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.lattice.marks import (
    ANSWER,
    ANSWER_EDGE,
    COPIED,
    FREE,
    GIVEN_PROSE,
    PRIVATE,
    PROMPT,
    RECORD,
    VARIABLE_PROMPT,
)
from vocabx_hf.vocabulary.lattice.usage import steps_across_answer_edges
from vocabx_hf.vocabulary.methods.vocabx.repeats import Repeats

# A word is now and then in a prompt by chance, so a rule that counts uses lets this share pass.
_MAX_STRAY_SHARE = 0.02
# Boilerplate is in nearly every example, and about once in each.
_BOILERPLATE_SHARE, _BOILERPLATE_USES = 0.9, 1.1
# Prompts quote the answers' structure, in schemas and earlier turns. A long list of tools does so many times over.
_MIN_STRUCTURE_SHARE, _MIN_STRUCTURE_EXAMPLES = 0.1, 0.5
# In people's prose, a macro must be how its first word goes on this often. So no word has two rival macros.
_FIRM_SHARE = 0.6
_LETTER, _DIGIT = regex.compile(r"\p{L}"), regex.compile(r"\p{N}")
_KEY_OF_ARGUMENTS = regex.compile("^(?:arguments|parameters)$")
_OPENING_BRACE, _CLOSING_BRACE = regex.compile(r"\{"), regex.compile(r"\}")


class Veto(NamedTuple):
    macros: Array
    """A mask of the candidates that are ruled out."""
    positions: Array | None = None
    """A mask of the lattice's positions whose words get no subwords."""


@dataclass(frozen=True)
class Rule:
    name: str
    evidence: str
    veto: Callable[[Repeats], Veto]


def _copied_values(repeats: Repeats) -> Veto:
    copied = repeats.marked(COPIED)
    return Veto(repeats.n_uses_touching(copied) > 0, copied)


def _word_edges(repeats: Repeats) -> Veto:
    # What the model writes is judged where it writes it. A call's closing braces end a word there, and not in a prompt.
    written = repeats.marked(ANSWER)
    n_written = repeats.n_uses_touching(written)
    in_answers = repeats.n_uses_inside_words(written) > n_written / 2
    anywhere = repeats.n_uses_inside_words(np.ones_like(written)) > repeats.n_uses / 2
    return Veto(np.where(n_written >= repeats.n_examples / 2, in_answers, anywhere))


def _varying_prompts(repeats: Repeats) -> Veto:
    read = repeats.marked(VARIABLE_PROMPT | RECORD)
    n_read = repeats.n_uses_touching(read)
    n_structure = repeats.n_uses_touching(repeats.marked(ANSWER), unless=repeats.marked(FREE))
    n_examples, n_all = repeats.candidates.n_documents, repeats.n_examples

    is_stray = n_read <= _MAX_STRAY_SHARE * repeats.n_uses
    is_boilerplate = (n_examples >= _BOILERPLATE_SHARE * n_all) & (repeats.n_uses <= _BOILERPLATE_USES * n_examples)
    is_structure = (n_structure >= _MIN_STRUCTURE_SHARE * n_read) | (n_structure >= _MIN_STRUCTURE_EXAMPLES * n_all)
    return Veto(~(is_stray | is_boilerplate | is_structure), read)


def _records(repeats: Repeats) -> Veto:
    read, written = repeats.marked(RECORD), repeats.marked(ANSWER)
    if not read.any():
        return Veto(np.zeros_like(repeats.n_uses, bool))
    n_read, n_written = repeats.n_uses_touching(read), repeats.n_uses_touching(written)

    # A definition says whether a call has any arguments, and training may show no tool that has none.
    opening, empty = _openings_of_arguments(repeats)
    vetoed = repeats.n_uses_running_into(opening) + repeats.n_uses_touching(empty) > 0
    # What answers have only within one longer phrase would be a token for the records alone.
    is_unwritten = (n_written == 0) | repeats.always_extend(written, cuts=opening)
    vetoed |= is_unwritten & (n_read > _MAX_STRAY_SHARE * repeats.n_uses)
    # Where reading records is the task, a fused system prompt or header saves little beside them, and slows learning.
    if len(np.unique(repeats.lattice.document[read])) > repeats.n_examples / 2:
        vetoed |= n_written == 0
    return Veto(vetoed, empty)


def _openings_of_arguments(repeats: Repeats) -> tuple[Array, Array]:
    """Masks of the braces that open a call's arguments, and of those among them that are closed at once."""
    after_key = np.roll(repeats.atoms_with(_KEY_OF_ARGUMENTS), len('":{'))
    opening = repeats.marked(ANSWER) & after_key & repeats.atoms_with(_OPENING_BRACE)
    return opening, opening & np.roll(repeats.atoms_with(_CLOSING_BRACE), -1)


def _numbers(repeats: Repeats) -> Veto:
    has_letter = repeats.atoms_with(_LETTER)
    is_number = repeats.atoms_with(_DIGIT) & ~has_letter
    ends_name = np.roll(has_letter, 1) & ~repeats.atoms_with(regex.compile("^ "))  # As in `t1`.
    leads_number = np.roll(is_number, -1) & ~has_letter  # Some bases make one word of a space and its digits.
    in_free_text = is_number & ~ends_name & repeats.marked(FREE)
    return Veto(repeats.n_uses_touching(in_free_text) > repeats.n_uses / 2, is_number | leads_number)


def _varied_prose(repeats: Repeats) -> Veto:
    n_written = repeats.n_uses - repeats.n_uses_touching(repeats.marked(PROMPT))
    is_prose = repeats.n_uses_touching(repeats.marked(GIVEN_PROSE)) > _MAX_STRAY_SHARE * n_written
    return Veto(is_prose & (n_written < _FIRM_SHARE * n_written[repeats.first_atoms]))


RULES = (
    Rule(
        "copied_values",
        "A model copies a value piece by piece as the base splits it, and unseen values come in those pieces.",
        _copied_values,
    ),
    Rule(
        "word_edges",
        "A macro that starts or ends inside one of the base's words leaves a rest that the model has never seen.",
        _word_edges,
    ),
    Rule(
        "varying_prompts",
        "A prompt's token is cheap, and a model learns to read a new one slowly. Fusing it shortens no answer.",
        _varying_prompts,
    ),
    Rule(
        "records",
        "A model that reads tools' definitions through new tokens recalls their arguments, where it should copy them.",
        _records,
    ),
    Rule(
        "numbers",
        "A number in free text is computed or copied digit by digit, and a macro would have the model recall it.",
        _numbers,
    ),
    Rule(
        "varied_prose",
        "Macros that start with one word share its probability, so on people's wording greedy decoding passes it over.",
        _varied_prose,
    ),
)


def rules_of(config: VocabXConfig) -> list[Rule]:
    for name in config.disabled_rules:
        check_choice("admission rule", name, [rule.name for rule in RULES])
    # `max` keeps only the rule for the values that the user names in `protect`.
    rules = RULES if config.resolved_preset.is_for_training else RULES[:1]
    return [rule for rule in rules if rule.name not in config.disabled_rules]


def keeps_guarantees(repeats: Repeats, barred: Sequence[str]) -> Veto:
    """A prompt ends between two tokens, and no token holds a name, a template's date or a `barred` string."""
    private = repeats.marked(PRIVATE)
    macros = repeats.cross(ANSWER_EDGE) | (repeats.n_uses_touching(private) > 0) | repeats.contain(barred)
    return Veto(macros, private | steps_across_answer_edges(repeats.lattice.marks, repeats.on_pretoken))


def leaves_prompts_alone(repeats: Repeats, min_examples: int) -> Veto:
    """Every token is one that the answers alone would have given. People edit their prompts, and keep them private."""
    read = repeats.marked(PROMPT)
    return Veto(repeats.n_uses - repeats.n_uses_touching(read) < min_examples, read)


def apply_policy(repeats: Repeats, config: VocabXConfig, barred: Sequence[str]) -> tuple[Array, Array]:
    """The two masks of a `Veto`, over the guarantees and the rules that apply."""
    vetoes = [keeps_guarantees(repeats, barred), *(rule.veto(repeats) for rule in rules_of(config))]
    if config.resolved_preset.is_for_training and not config.learn_prompts:
        vetoes.append(leaves_prompts_alone(repeats, config.resolved_preset.min_examples))
    macros = np.logical_or.reduce([veto.macros for veto in vetoes])
    positions = np.logical_or.reduce([veto.positions for veto in vetoes if veto.positions is not None])
    return macros, positions
