"""Keep a local engine in a process of its own, so that its memory is measured apart and is freed when it ends.

`multiprocessing` would import the caller's script in that process, and so start a training script over again.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

from vocabx_hf.errors import MissingExtraError, VocabXError, first_line, needs_train_extra
from vocabx_hf.measure.backends import Backend, Batch, Engine, Request, Workload

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Failure(NamedTuple):
    cause: str


class Worker(Backend):
    """`advice` ends the message of any failure of the engine's own."""

    def __init__(self, name: str, engine: Engine, workload: Workload, advice: str = "") -> None:
        if engine.backend == "vllm" and not find_spec("vllm"):
            raise MissingExtraError("vLLM is not installed. Install the `vllm` extra: pip install 'vocabx-hf[vllm]'")
        self._label, self._advice = f"{engine.backend} failed on {name}", advice
        # With torchrun's variables, vLLM would wait for the launcher to serve its process group.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("TORCHELASTIC_")}
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._ask("load", name, engine, workload)

    def run(self, requests: list[Request]) -> Batch:
        return self._ask("run", requests)

    def describe(self) -> dict[str, Any]:
        return self._ask("describe")

    def head_row_seconds(self, batch_size: int) -> float | None:
        return self._ask("head_row_seconds", batch_size)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.terminate()

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            _send((method, arguments), self._process.stdin)
            reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            reply = _Failure("its process died")
        if isinstance(reply, _Failure):
            reply = VocabXError(f"{self._label}: {reply.cause}. {self._advice}".strip())
        if isinstance(reply, VocabXError):
            self.close()
            raise reply
        return reply


def serve() -> None:
    """The worker's side. It ends when the caller does."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines log to standard output.
    backend = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        reply: Any = None
        try:
            if method == "load":
                backend = _load(*arguments)
            else:
                reply = getattr(backend, method)(*arguments)
        except VocabXError as error:
            reply = error
        except Exception as error:  # Whatever the engine raised, which may not survive pickling.
            reply = _Failure(first_line(error))
        _send(reply, replies)


def _load(name: str, engine: Engine, workload: Workload) -> Backend:
    with needs_train_extra("`vocabx bench`"):
        from vocabx_hf.measure.backends.local import TransformersBackend
        from vocabx_hf.measure.backends.with_vllm import VllmBackend
    return VllmBackend(name, engine, workload) if engine.backend == "vllm" else TransformersBackend(name, engine)


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
