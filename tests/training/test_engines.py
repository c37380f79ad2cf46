"""Which engine answers, and what is kept when one fails. The real vLLM is in `make test-vllm`."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import toys

from vocabx_hf import VocabXError
from vocabx_hf.measure.backends import Batch, Completion
from vocabx_hf.measure.generation import LengthLimit, generate_answers
from vocabx_hf.training.stages import answerer, engines
from vocabx_hf.training.stages.answerer import Answerer, Prompt
from vocabx_hf.training.stages.engines import Engines

TURNS = toys.parsed([toys.chat(f"Question {'x' * (7 * i % 10)}", f"Answer {i}") for i in range(10)])
PROMPTS = list(map(Prompt, TURNS))
ON_VLLM = "Written on vLLM"


@pytest.fixture
def worker(monkeypatch):
    """Stands in for the class of vLLM's process. Ten prompts are enough for it, in chunks of four."""
    stand_in = Mock()
    stand_in.return_value.run.side_effect = lambda requests: Batch(0, [Completion("complete", ON_VLLM)] * len(requests))
    monkeypatch.setattr(engines, "Worker", stand_in)
    monkeypatch.setattr(engines, "find_spec", lambda _: True)
    monkeypatch.setattr(engines, "_MIN_PROMPTS_FOR_VLLM", len(PROMPTS))
    monkeypatch.setattr(answerer, "_CHUNK", 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return stand_in


def loaded(**settings):
    tokenizer = toys.tokenizer()
    return Engines(toys.model(tokenizer), tokenizer, **settings)


def n_on_vllm(written):
    return sum(each.text == ON_VLLM for each in written)


@pytest.mark.parametrize(
    ("settings", "n_prompts", "expected"),
    [
        ({"saved": "control"}, 10, 10),
        ({"saved": "control"}, 9, 0),
        ({}, 10, 0),
        ({"saved": "control", "backend": "transformers"}, 10, 0),
        ({"saved": "control", "backend": "vllm"}, 1, 1),
    ],
)
def test_vllm_answers_many_prompts_of_a_saved_model(settings, n_prompts, expected, worker, tmp_path):
    written = Answerer(loaded(**settings), "id", tmp_path).answer(PROMPTS[:n_prompts], 3)
    assert (len(written), n_on_vllm(written)) == (n_prompts, expected)


def test_a_model_that_trains_on_the_cpu_leaves_the_gpu_alone(worker, monkeypatch):
    used = loaded(saved="control")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    used.run(answer_rest := Mock(), len(PROMPTS))
    answer_rest.assert_called_once_with(used._transformers)


@pytest.mark.parametrize(("autocast", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_vllm_answers_in_the_precision_of_training(autocast, dtype, worker, tmp_path):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        Answerer(loaded(saved="control"), "id", tmp_path).answer(PROMPTS, 3)
    name, _, workload = worker.call_args.args
    assert (name, workload.dtype) == ("control", dtype)


def test_if_vllm_fails_its_answers_stay_and_transformers_writes_the_rest(worker, tmp_path, caplog):
    first = Batch(0, [Completion("complete", ON_VLLM)] * 4)
    worker.return_value.run.side_effect = [first, VocabXError("vllm failed: no memory.")]
    answering = Answerer(loaded(saved="control"), "id", tmp_path)
    written = answering.answer(PROMPTS, 3)
    assert (len(written), n_on_vllm(written)) == (10, 4)
    assert "no memory" in caplog.text

    answering.answer([prompt._replace(prefill="So") for prompt in PROMPTS], 3)
    assert worker.call_count == 1


def test_a_failure_of_the_backend_that_was_asked_for_is_an_error(worker, tmp_path):
    worker.side_effect = VocabXError("vllm failed: no memory.")
    with pytest.raises(VocabXError, match="no memory"):
        Answerer(loaded(saved="control", backend="vllm"), "id", tmp_path).answer(PROMPTS, 3)


def test_the_answers_for_a_verdict_survive_a_kill_and_keep_their_order(tmp_path, monkeypatch):
    used, asked = loaded(), []
    cap = LengthLimit(used.processor, 4)

    def killed_in_second_chunk(model, processor, turns, *rest):
        asked.append(len(turns))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return generate_answers(model, processor, turns, *rest)

    monkeypatch.setattr(answerer, "_CHUNK", 4)
    monkeypatch.setattr(answerer, "generate_answers", killed_in_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        Answerer(used, "id", tmp_path).answers_to_judge(TURNS, cap)
    answers = Answerer(used, "id", tmp_path).answers_to_judge(TURNS, cap)
    assert asked == [4, 4, 4, 2]
    assert answers == generate_answers(used.model, used.processor, TURNS, cap)


UNGUARDED_SCRIPT = """
import sys
from vocabx_hf import VocabXError
from vocabx_hf.measure.backends import Engine, Request, Workload
from vocabx_hf.measure.backends.worker import Worker

print("started")
try:
    Worker(sys.argv[1], Engine("vllm"), Workload([Request("Hi", False, 4)], 1), "Advice.")
except VocabXError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("vllm", "cause"),
    [("print('a log'); raise RuntimeError('no kernel')", "no kernel"), ("import os; os._exit(1)", "its process died")],
    ids=["error", "crash"],
)
def test_an_engines_process_does_not_run_the_script_again_and_tells_why_it_failed(vllm, cause, base_folder, tmp_path):
    (tmp_path / "vllm.py").write_text(vllm)
    (script := tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    run = subprocess.run([sys.executable, script, base_folder], capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == ["started", f"vllm failed on {base_folder}: {cause}. Advice."]
    assert "started" not in run.stderr
