"""How many answers take a turn that the control would hardly have taken.

A garbled sentence may have every value and repeat nothing, so that no count of its words finds it. But it has a word
that the control thinks far less likely than its own choice at that place.
"""

from benchmarks import models

# In nats, so about 55 times less likely. In samples of `replies`, most answers beyond it were wrong or garbled.
MIN_GAP = 4


def departures(control_folder, examples, control_answers, answers, dtype):
    """The percent of `answers` that depart. One that the control has written too does not."""
    differing = [i for i, answer in enumerate(answers) if answer.text != control_answers[i].text]
    gaps = widest_gaps(control_folder, [examples[i] for i in differing], [answers[i] for i in differing], dtype)
    return round(100 * sum(gap > MIN_GAP for gap in gaps) / len(answers), 3)


def widest_gaps(control_folder, examples, answers, dtype):
    """For each answer, the most by which the control's favourite token leads the written one."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(control_folder, dtype=dtype).to(models.device())
    tokenizer = AutoTokenizer.from_pretrained(control_folder)
    gaps = []
    for example, answer in zip(examples, answers, strict=True):
        prompt = tokenizer.encode(models.prompt_text(tokenizer, example), add_special_tokens=False)
        written = tokenizer.encode(answer.text, add_special_tokens=False)
        ending = [tokenizer.eos_token_id] if answer.stopped else []
        gaps.append(_widest_gap(model, prompt, written + ending))
    return gaps


def _widest_gap(model, prompt, written):
    import torch

    if not written:
        return 0.0
    ids = torch.tensor([prompt + written], device=model.device)
    with torch.no_grad():
        logits = model(ids[:, :-1], logits_to_keep=len(written), use_cache=False).logits[0].float()
    of_written = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return float((logits.amax(dim=1) - of_written).max())
