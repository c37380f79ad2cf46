"""Say which route suits the data: the callback, or `vocabx distill`."""

from __future__ import annotations

from dataclasses import replace

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import Corpus
from vocabx_hf.report import Report, saving, sections
from vocabx_hf.vocabulary.learner import Learner
from vocabx_hf.vocabulary.trainer import learn_from_corpus

_MAX_BYTES = 16 << 20
# A second training run is worth it if it takes this share off what is left.
_WORTHWHILE = 0.1


def advise(report: Report, learner: Learner, corpus: Corpus, renderer: Renderer) -> sections.Route | None:
    """`report` is that of `learner`. The estimate is from a second vocabulary, learnt as `distill` would."""
    config = learner.config
    if "assistant" not in report.tokens["fields"] or (config.preset, config.method) != ("safe", "vocabx"):
        return None
    sample = replace(corpus, learning=corpus.learning.split(_MAX_BYTES)[0])
    taught = learn_from_corpus(Learner(learner.model, config.for_a_teacher(())), sample, renderer).report
    plain, distilled = (saving(each.tokens["fields"]["assistant"]) for each in (report, taught))
    distilled = max(distilled, plain)
    figures = f"The callback would save {plain:.0%} of the answer tokens, and `vocabx distill` about {distilled:.0%}."
    route: sections.Route = {
        "basis": "estimated",
        "data": report.tokens["data"],
        "name": "callback",
        "advice": f"{figures} Use the callback, or `vocabx adapt`.",
        "saving_with_distill": round(distilled, 4),
    }
    if distilled - plain >= _WORTHWHILE * (1 - plain):
        route["name"], route["advice"] = "distill", f"{figures} Fine-tune as usual, and then run `vocabx distill`."
    elif plain < _WORTHWHILE:
        route["name"] = "neither"
        route["advice"] = f"{figures} Neither pays on so little repeated text. More prompts would help `distill`."
    return route
