"""Calibrate a trained model's head for greedy decoding.

Tokens that start with the same piece share its probability. If ` has`, ` has a` and ` has been` get 0.2 each, greedy
decoding writes ` is` at 0.4, which the model thinks less likely. So each macro gets a bias, fitted on the training
answers, under which the likeliest token is the one that choosing piece by piece would reach.

1. Run the model, and keep its likeliest tokens at each place.
2. Fit the biases to the labels. That undoes any earlier calibration, so calibrating twice is calibrating once.
3. Move each group's probability onto the token that choosing piece by piece reaches. Fit the biases so that
   each macro wins as often as it then does.
4. Fold the biases into the head's rows, along a direction that every hidden state has about equally much of.
"""

from __future__ import annotations

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.reading.sources import rows_of
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model, Processor
from vocabx_hf.model.hardware import has_shards
from vocabx_hf.model.head import evaluating, run_head
from vocabx_hf.model.remap import swap_metadata, unwrapped
from vocabx_hf.progress import track
from vocabx_hf.report.digests import digest
from vocabx_hf.tokenizer.loading import tokenizer_of
from vocabx_hf.tokenizer.manifest import is_adapted
from vocabx_hf.tokenizer.pieces import Pieces
from vocabx_hf.training.checks import check_same_vocabulary
from vocabx_hf.training.embeddings.head_rows import add_to_head, head_is_tied
from vocabx_hf.training.labels import Labeller

# A pass without gradients costs a third of one with, so a fifth of the examples adds about 7% to an epoch.
_SHARE_OF_EXAMPLES, _MIN_EXAMPLES, MAX_EXAMPLES = 0.2, 64, 2_000
# These bound the memory, whatever the data: 64 tokens at each of 40,000 places, and the logits of one batch.
# More data brings more macros, and each must be seen to be fitted. With 1,450 macros, a third as many places cost
# 4 points of the saving, and over half a point of chrF.
_N_LIKELIEST, _MAX_POSITIONS, _MAX_POSITIONS_EACH, _MAX_TOKENS = 64, 40_000, 256, 2_048
# A walk goes on to the next piece if that holds this share of the probability that stops here. It is below 1 since a
# shorter token is also how a longer phrase begins that has no macro. At this value one-line replies come out about as
# long as a plain fine-tune's. At 0.25 they are shorter, and at 0.1 they are padded with stock phrases.
GO_ON_RATIO = 0.16
# A token below this probability changes no choice.
_MIN_PROBABILITY = 1e-3
# One sighting says too little about a token. The slack keeps a bias finite where a token should never or always win.
_MIN_SIGHTINGS, _HALF_A_USE = 2, 0.5
# Greedy decoding is sampling at a temperature of 0. The fit counts wins at this one, where they still change smoothly
# with a bias. At 1 it would match probabilities alone, and a macro that is often a close second would never be written.
_NEARLY_GREEDY = 0.3
# The fit ends when no bias moves by this much, in logits.
_MAX_ITERATIONS, _SETTLED = 100, 1e-3
# A fit that would move the average use by less, in logits, has found the head calibrated already.
_NO_CHANGE = 0.05
# A ridge shortens the direction. A tied row may change only so far, and the small ridge would cut off SmolLM2's
# largest biases. The large one halves the direction's length there, and a bias is then off by 4% in place of 3%.
_RIDGE, _TIED_RIDGE = 1e-3, 0.1
_STAMP_KEY = "calibrated"


class _Sample(NamedTuple):
    """A row for each place in the answers."""

    ids: torch.Tensor
    probabilities: torch.Tensor
    """Of `ids`: the likeliest tokens, with the label among them."""
    labels: torch.Tensor
    direction: torch.Tensor
    """Added to a row of the head, it raises that token's logit by about 1 everywhere."""


def calibrate_head(model: Model, tokenizer: Processor, examples: Iterable[Any]) -> None:
    """Calibrate a trained model with an adapted vocabulary, in place, so that greedy decoding picks the best words.

    Only rows of the head change, so every stock runtime gains. The callback does this by itself.

    Args:
        model: A transformers model, or a PEFT model around one.
        tokenizer: Its adapted tokenizer, or its processor if it reads images.
        examples: Training examples with answers, in any shape that vocabx reads. A sample of them is used.
    """
    if not is_adapted(tokenizer_of(tokenizer)):
        raise VocabXError("This tokenizer has the base's vocabulary, so there is nothing to calibrate.")
    check_same_vocabulary(unwrapped(model).config, tokenizer_of(tokenizer))
    if isinstance(examples, (str, Mapping)):
        raise VocabXError(f"examples is a single {type(examples).__name__}. Pass a list or one split of a data set.")
    # A stream may have no end.
    parsed = [each for each in map(parse_example, islice(rows_of(examples), 50 * MAX_EXAMPLES)) if each.has_answer]
    if not parsed:
        raise VocabXError("No example has an answer to calibrate on. Pass the examples that the model was trained on.")
    calibrate(model, tokenizer, random.Random(0).sample(parsed, n_examples_for(len(parsed))))


def n_examples_for(n_trained_on: int) -> int:
    return min(max(round(_SHARE_OF_EXAMPLES * n_trained_on), _MIN_EXAMPLES), n_trained_on, MAX_EXAMPLES)


def calibrate(model: Model, processor: Processor, examples: Sequence[Example], *, undo: bool = False) -> None:
    """With `undo`, stop after fitting the labels, as training wants the head. Sharded, every process calls this."""
    metadata, stamp = swap_metadata(unwrapped(model).config), _stamp(model, examples)
    if stamp and metadata.get(_STAMP_KEY) == stamp and not undo:
        return
    pieces = Pieces(tokenizer_of(processor)).of_macros
    sample = _sample(model, processor, examples) if pieces else None
    if sample is None:
        return

    n_rows = int(max(sample.ids.max(), max(pieces))) + 1
    sightings = torch.bincount(sample.labels, minlength=n_rows).double()
    fitted = torch.zeros(n_rows, dtype=torch.bool)
    fitted[list(pieces)] = True
    fitted &= sightings >= _MIN_SIGHTINGS

    bias = _fit(sample, sightings, sightings.sqrt(), fitted)  # A count is uncertain by its root.
    if not undo:
        targets = _piecewise_counts(sample.ids, _biased(sample, bias), pieces, n_rows)
        sharpened = sample._replace(probabilities=_sharpened(sample.probabilities))
        bias = _NEARLY_GREEDY * _fit(sharpened, targets, _HALF_A_USE, fitted)

    if (bias.abs() * sightings).sum() > _NO_CHANGE * sightings[fitted].sum():
        add_to_head(model, fitted.nonzero()[:, 0], bias[fitted, None].float() * sample.direction)
    metadata.pop(_STAMP_KEY, None)
    if stamp and not undo:
        metadata[_STAMP_KEY] = _stamp(model, examples)


def _stamp(model: Model, examples: Sequence[Example]) -> str | None:
    """It names the weights and the examples, so that a repeat changes no bit. None if the weights are not at hand."""
    if model is not unwrapped(model) or has_shards(model):
        return None
    texts = "\0".join(sorted(text for example in examples for text in example.texts()))
    return digest(model.parameters()) + hashlib.sha256(texts.encode(errors="replace")).hexdigest()[:8]


def _sample(model: Model, processor: Processor, examples: Sequence[Example]) -> _Sample | None:
    context = getattr(unwrapped(model).config.get_text_config(), "max_position_embeddings", None)
    labeller = Labeller(processor, min(context or _MAX_TOKENS, _MAX_TOKENS))
    is_tied = head_is_tied(model)
    ids, probabilities, labels = [], [], []
    gram = total = torch.zeros((), dtype=torch.float64)
    slope = torch.zeros(2, dtype=torch.float64)
    batches = labeller.batches(examples, _MAX_POSITIONS_EACH, _MAX_POSITIONS)
    with evaluating(model):
        for batch in track(batches, "Calibrating the head", len(batches)):
            run = run_head(model, labeller(batch), _MAX_POSITIONS_EACH)
            if run is None:
                continue
            ranked = run.logits.scatter(1, run.labels[:, None], torch.inf)
            likeliest = ranked.topk(min(_N_LIKELIEST, ranked.shape[1])).indices
            ids.append(likeliest.cpu())
            probabilities.append(run.logits.softmax(dim=1).gather(1, likeliest).cpu())
            labels.append(run.labels.cpu())

            hidden = run.hidden.cpu().double()
            gram, total = gram + hidden.T @ hidden, total + hidden.sum(dim=0)
            scores, logits = (_centred(each.gather(1, likeliest)) for each in (run.scores, run.logits))
            slope += torch.stack(((scores * logits).sum(), scores.square().sum())).cpu()
    # A model whose training diverged is reported when it is verified.
    if not labels or not (gram.isfinite().all() and slope[0] > 0):
        return None

    # Least squares for `hidden @ direction = 1`. Some models scale the head's scores into logits, by `slope`.
    ridge = (_TIED_RIDGE if is_tied else _RIDGE) * gram.diagonal().median() * torch.eye(len(gram))
    direction = torch.linalg.solve(gram + ridge, total) * slope[1] / slope[0]
    return _Sample(torch.cat(ids), torch.cat(probabilities).double(), torch.cat(labels), direction.float())


def _centred(rows: torch.Tensor) -> torch.Tensor:
    return rows - rows.mean(dim=1, keepdim=True)


def _biased(sample: _Sample, bias: torch.Tensor) -> torch.Tensor:
    """The probabilities of the likeliest tokens under these biases."""
    weights = sample.probabilities * bias.exp()[sample.ids]
    others = (1 - sample.probabilities.sum(dim=1, keepdim=True)).clamp(min=0)
    return weights / (weights.sum(dim=1, keepdim=True) + others)


def _sharpened(probabilities: torch.Tensor) -> torch.Tensor:
    return (probabilities.log() / _NEARLY_GREEDY).softmax(dim=-1)


def _fit(sample: _Sample, counts: torch.Tensor, slack: torch.Tensor | float, fitted: torch.Tensor) -> torch.Tensor:
    """The least biases under which each fitted token is expected within `slack` of its count, by iterative scaling.

    So a token that the model is sure of and right about, as most of a JSON answer's are, is left alone.
    """
    bias = torch.zeros_like(counts)
    for _ in range(_MAX_ITERATIONS):
        expected = torch.bincount(sample.ids.flatten(), _biased(sample, bias).flatten(), len(counts)).clamp(min=1e-9)
        unbiased = expected / bias.exp()
        wanted = unbiased.clamp(min=counts - slack, max=counts + slack)
        last, bias = bias, torch.where(fitted, (wanted / unbiased).log(), 0)
        if (bias - last).abs().max() < _SETTLED:
            break
    return bias


def _piecewise_counts(
    ids: torch.Tensor, probabilities: torch.Tensor, pieces: Mapping[int, tuple[int, ...]], n_rows: int
) -> torch.Tensor:
    """How often each token would win, were each group's probability all on the token that its walk reaches."""
    counts = [0.0] * n_rows
    for row_ids, row in zip(ids.tolist(), probabilities.tolist(), strict=True):
        groups = defaultdict(list)
        for i, probability in zip(row_ids, row, strict=True):
            if probability >= _MIN_PROBABILITY:
                spelt = pieces.get(i, (i,))
                groups[spelt[0]].append(_Option(i, spelt, probability))
        weights = {_walk(group): _mass(group) ** (1 / _NEARLY_GREEDY) for group in groups.values()}
        total = sum(weights.values())
        for i, weight in weights.items():
            counts[i] += weight / total
    return torch.tensor(counts, dtype=torch.float64)


class _Option(NamedTuple):
    id: int
    pieces: tuple[int, ...]
    probability: float


def _walk(options: list[_Option]) -> int:
    """The token that is reached by taking the likeliest next piece, for as long as that is likely enough.

    >>> _walk([_Option(1, (1,), 0.2), _Option(8, (1, 2), 0.15), _Option(9, (1, 2, 3), 0.01), _Option(7, (1, 4), 0.1)])
    8
    """
    depth = 1
    while len(options) > 1:
        ended = [option for option in options if len(option.pieces) == depth]
        by_piece = defaultdict(list)
        for option in options:
            if len(option.pieces) > depth:
                by_piece[option.pieces[depth]].append(option)
        likeliest = max(by_piece.values(), key=_mass, default=[])
        if ended and _mass(likeliest) < GO_ON_RATIO * _mass(ended):
            return ended[0].id
        options, depth = likeliest, depth + 1
    return options[0].id


def _mass(options: Sequence[_Option]) -> float:
    return sum(option.probability for option in options)
