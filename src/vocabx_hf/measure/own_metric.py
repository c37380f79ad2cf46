"""Load the metric that a user names: a function, or a module of Hugging Face's `evaluate`."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vocabx_hf.errors import MissingExtraError, VocabXError, first_line
from vocabx_hf.measure.metrics import Metric
from vocabx_hf.measure.scoring import Answer, final_answer
from vocabx_hf.measure.verdict import Scale

_SCALE = re.compile(r"@(-?[\d.]+):(-?[\d.]+)$")
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


def load_metric(given: str | Path | Callable[..., Any]) -> Metric:
    """After a `#`, `given` may name one of several figures that it returns; and after an `@`, its scale."""
    scale = None
    key = ""
    if callable(given):
        function = given
        name = getattr(given, "__name__", type(given).__name__)
    else:
        named = str(given)
        if declared := _SCALE.search(named):
            named = named[: declared.start()]
            scale = declared.groups()
        source, _, key = named.partition("#")
        if _FUNCTION.fullmatch(source):
            function = _function(source)
            name = source.partition(":")[2]
        else:
            function = _module(source)
            name = Path(source).stem
    wants_prompt = "prompt" in list(inspect.signature(function).parameters)[2:]
    score = partial(_score, function, name, key, wants_prompt)
    return Metric(key or name, score, _checked_scale(scale or getattr(function, "scale", None), name))


def _checked_scale(scale: Any, name: str) -> Scale | None:
    if scale is None:
        return None
    with suppress(TypeError, ValueError):
        lowest, highest = map(float, scale)
        if -math.inf < lowest < highest < math.inf:
            return lowest, highest
    raise VocabXError(f"The scale of {name}, {scale!r}, is not usable. Give its lowest and its highest score.")


def _function(source: str) -> Callable[..., Any]:
    sys.path.append(str(Path.cwd()))  # An installed command does not look in the working directory.
    try:
        function = resolve_name(source)
    except Exception as error:  # Importing runs the user's code.
        raise VocabXError(f"The metric {source} has not loaded: {first_line(error)}. Check its name.") from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if not callable(function):
        raise VocabXError(f"The metric {source} is no function. Name one that takes (prediction, reference).")
    return function


def _module(source: str) -> Callable[..., Any]:
    if not find_spec("evaluate"):
        raise MissingExtraError(f"The metric {source} needs Hugging Face's evaluate: pip install 'vocabx-hf[evaluate]'")
    import evaluate

    try:
        module = evaluate.load(source, keep_in_memory=True)
    except Exception as error:
        raise VocabXError(
            f"No metric could be loaded from {source!r}: {first_line(error)}. Give the name or the folder of an "
            "`evaluate` module, or package.module:function."
        ) from error
    return lambda prediction, reference: module.compute(predictions=[prediction], references=[reference])


def _score(function: Callable[..., Any], name: str, key: str, wants_prompt: bool, prompt: str, answer: Answer) -> float:
    texts = final_answer(answer.text), final_answer(answer.reference)
    try:
        result = function(*texts, **({"prompt": prompt} if wants_prompt else {}))
        if isinstance(result, Mapping):
            result = result[key or _only_key(result, name)]
        (score,) = map(float, result if isinstance(result, (list, tuple)) else [result])
    except VocabXError:
        raise
    except Exception as error:
        raise VocabXError(
            f"The metric {name} failed: {type(error).__name__}: {first_line(error)}. It must take a prediction and "
            "a reference, and return a number that is higher for a better answer."
        ) from error
    if not math.isfinite(score):
        raise VocabXError(f"The metric {name} returned {score}. It must return a finite number for every answer.")
    return score


def _only_key(result: Mapping[str, Any], name: str) -> str:
    if keys := [key for key in (name, "score") if key in result] or (list(result) if len(result) == 1 else []):
        return keys[0]
    raise VocabXError(f"The metric {name} returns {', '.join(result)}. Add one to its name, as #{next(iter(result))}.")
