"""Count the tokens that a processor writes for images. No vocabulary shortens them, and they are part of the cost."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.hints import Processor
from vocabx_hf.tokenizer.loading import tokenizer_of

# Each image is decoded and resized to be counted, and most of one data set's are alike in size.
N_COUNTED = 16


def image_tokens_per_example(processor: Processor, examples: Iterable[Example]) -> float:
    """Beyond the placeholders that the chat template writes."""
    if not hasattr(processor, "image_processor"):
        return 0
    tokenizer, sample = tokenizer_of(processor), list(islice(examples, N_COUNTED))
    renderer, n_added = Renderer(tokenizer), 0
    for example in sample:
        if example.pictures:
            text, images = renderer.render(example).text, [picture.open() for picture in example.pictures]
            (ids,) = processor(text=[text], images=[images], add_special_tokens=False)["input_ids"]
            n_added += len(ids) - len(tokenizer.encode(text, add_special_tokens=False))
    return n_added / max(len(sample), 1)
