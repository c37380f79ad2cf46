"""A trained model's answers, through the stock loaders. They are generated once, and kept."""

from benchmarks import models, tasks
from benchmarks.measures import Answer
from benchmarks.results import digest, read_json, write_json


def answers_of(folder, examples, dtype, temperature=0, prefills=None):
    """An answer to each example. `prefills` holds the text that each answer must start with."""
    prefills = prefills or [""] * len(examples)
    path = folder.parent / "answers" / f"{folder.name}.{digest([examples, dtype, temperature, prefills])}.json"
    if not path.exists():
        write_json(path, _generate(folder, examples, dtype, temperature, prefills))
    return [Answer(*answer) for answer in read_json(path)]


def max_characters(examples):
    """Twice the longest reference, so that only an answer that runs away meets it."""
    return 2 * max(len(tasks.reference(example)) for example in examples)


def _generate(folder, examples, dtype, temperature, prefills):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks import decoding

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(models.device())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [models.prompt_text(tokenizer, example) + start for example, start in zip(examples, prefills, strict=True)]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    endings = decoding.answers(model, tokenizer, prompts, max_characters(examples), temperature)
    return [ending._replace(text=start + ending.text) for start, ending in zip(prefills, endings, strict=True)]
