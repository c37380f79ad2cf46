"""Which repeats of the text may become tokens: every admission rule, with its name and its evidence.

The guarantees have no switch, and most need no rule here. Private strings and the text across a forced boundary never
enter the lattice, and a macro has at most `MAX_MACRO_BYTES`. The others are in `keeps_guarantees`. The `RULES` are
judgements about accuracy, and `disabled_rules` switches each off.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vocabx_hf.options import VocabXConfig, check_choice
from vocabx_hf.protection.choices import CHOICES_RULE
from vocabx_hf.protection.free_text import BOILERPLATE_SHARE
from vocabx_hf.vocabulary.kernels import Array
from vocabx_hf.vocabulary.lattice import marks
from vocabx_hf.vocabulary.lattice.usage import steps_across_answer_edges
from vocabx_hf.vocabulary.methods.vocabx.repeats import Repeats

# A word is now and then in a prompt by chance, so a rule that counts uses lets this share pass.
_MAX_STRAY_SHARE = 0.02
# Boilerplate is about once in each example that has it.
_BOILERPLATE_USES = 1.1
# Prompts quote the answers' structure, in schemas and earlier turns. So answers need only this share of the uses.
_MIN_STRUCTURE_SHARE = 0.1
# In people's prose, a macro must be how its first word goes on this often. So no word has two rival macros.
_FIRM_SHARE = 0.6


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
    copied = repeats.marked(marks.COPIED)
    return Veto(repeats.n_uses_touching(copied) > 0, copied)


def _word_edges(repeats: Repeats) -> Veto:
    # What the model writes is judged where it writes it. A call's closing braces end a word there, and not in a prompt.
    written = repeats.marked(marks.ANSWER)
    n_written = repeats.n_uses_touching(written)
    in_answers = repeats.n_uses_inside_words(written) > n_written / 2
    anywhere = repeats.n_uses_inside_words(np.ones_like(written)) > repeats.n_uses / 2
    return Veto(np.where(n_written >= repeats.n_examples / 2, in_answers, anywhere))


def _opening_quotes(repeats: Repeats) -> Veto:
    n_crossing = repeats.n_uses_running_into(repeats.marked(marks.OPENS_STRING))
    return Veto(n_crossing > _MAX_STRAY_SHARE * repeats.n_uses)


def _varying_prompts(repeats: Repeats) -> Veto:
    read = repeats.marked(marks.VARIABLE_PROMPT | marks.RECORD)
    n_read = repeats.n_uses_touching(read)
    n_structure = repeats.n_uses_touching(repeats.marked(marks.ANSWER), unless=repeats.marked(marks.FREE))
    n_examples, n_all = repeats.candidates.n_documents, repeats.n_examples

    is_stray = n_read <= _MAX_STRAY_SHARE * repeats.n_uses
    is_boilerplate = (n_examples >= BOILERPLATE_SHARE * n_all) & (repeats.n_uses <= _BOILERPLATE_USES * n_examples)
    # A long list of tools quotes it many times over, so it is also enough that half of the answers have it.
    is_structure = (n_structure >= _MIN_STRUCTURE_SHARE * n_read) | (n_structure >= n_all / 2)
    return Veto(~(is_stray | is_boilerplate | is_structure), read)


def _records(repeats: Repeats) -> Veto:
    read = repeats.marked(marks.RECORD)
    written = repeats.marked(marks.ANSWER)
    if not read.any():
        return Veto(np.zeros_like(repeats.n_uses, bool))
    n_read = repeats.n_uses_touching(read)
    n_written = repeats.n_uses_touching(written)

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
    after_key = np.roll(repeats.atoms_with("^(?:arguments|parameters)$"), len('":{'))
    opening = repeats.marked(marks.ANSWER) & after_key & repeats.atoms_with(r"\{")
    return opening, opening & np.roll(repeats.atoms_with(r"\}"), -1)


def _numbers(repeats: Repeats) -> Veto:
    has_letter = repeats.atoms_with(r"\p{L}")
    is_number = repeats.atoms_with(r"\p{N}") & ~has_letter
    ends_name = np.roll(has_letter, 1) & ~repeats.atoms_with("^ ")  # As in `t1`.
    leads_number = np.roll(is_number, -1) & ~has_letter  # Some bases make one word of a space and its digits.
    in_free_text = is_number & ~ends_name & repeats.marked(marks.FREE)
    return Veto(repeats.n_uses_touching(in_free_text) > repeats.n_uses / 2, is_number | leads_number)


def _varied_prose(repeats: Repeats) -> Veto:
    n_written = repeats.n_uses - repeats.n_uses_touching(repeats.marked(marks.PROMPT))
    is_prose = repeats.n_uses_touching(repeats.marked(marks.GIVEN_PROSE)) > _MAX_STRAY_SHARE * n_written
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
        "opening_quotes",
        "Macros that join a key to its free text share the key's probability, so a model may skip the key.",
        _opening_quotes,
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
        check_choice("admission rule", name, [*(rule.name for rule in RULES), CHOICES_RULE])
    rules = [rule for rule in RULES if rule.name not in config.disabled_rules]
    if config.resolved_preset.is_for_training:
        return rules
    # `max` keeps only the rule for the values that the user names in `protect`.
    return [rule for rule in rules if rule.name == "copied_values"]


def keeps_guarantees(repeats: Repeats, barred: Sequence[str]) -> Veto:
    """A prompt ends between two tokens, and no token holds a name, a template's date or a `barred` string."""
    private = repeats.marked(marks.PRIVATE)
    macros = repeats.cross(marks.ANSWER_EDGE) | (repeats.n_uses_touching(private) > 0) | repeats.contain(barred)
    return Veto(macros, private | steps_across_answer_edges(repeats.lattice.marks, repeats.on_pretoken))


def leaves_prompts_alone(repeats: Repeats, min_examples: int) -> Veto:
    """Every token is one that the answers alone would have given. People edit their prompts, and keep them private."""
    read = repeats.marked(marks.PROMPT)
    return Veto(repeats.n_uses - repeats.n_uses_touching(read) < min_examples, read)


def apply_policy(repeats: Repeats, config: VocabXConfig, barred: Sequence[str]) -> tuple[Array, Array]:
    """The two masks of a `Veto`, over the guarantees and the rules that apply."""
    vetoes = [keeps_guarantees(repeats, barred), *(rule.veto(repeats) for rule in rules_of(config))]
    if config.resolved_preset.is_for_training and not config.learn_prompts:
        vetoes.append(leaves_prompts_alone(repeats, config.resolved_preset.min_examples))
    macros = np.logical_or.reduce([veto.macros for veto in vetoes])
    positions = np.logical_or.reduce([veto.positions for veto in vetoes if veto.positions is not None])
    return macros, positions
