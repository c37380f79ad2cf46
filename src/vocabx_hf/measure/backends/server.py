"""Time an OpenAI-compatible server. A batch is that many requests in flight at once."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast
from urllib.parse import urlsplit

import openai
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from vocabx_hf.corpus.examples.images import with_data_urls
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.measure.backends import Backend, Batch, Completion, Request, outcome_of
from vocabx_hf.progress import warn

RETRY_SECONDS = (2, 6, 18)
_MAX_WAIT_SECONDS = 300
_BUSY = {
    429: "keeps limiting the rate. Lower --batch-size, or wait",
    503: "stays unavailable. Wait until it has loaded its model, or lower --batch-size",
}
# vLLM and SGLang apply the penalty in a folder's generation_config.json unless they are sent one. llama.cpp has
# another name for it.
_NO_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
# Ollama signs each reply with this. Its /completions has no way to take a prompt as it is.
_OLLAMA = "fp_ollama"


class _BusyError(VocabXError):
    seconds: float = 0
    """What the server asked to be given."""


class _RequestError(VocabXError):
    """The server is up, and refused or lost this one request."""


class _BadRequestError(_RequestError):
    pass


class ServerBackend(Backend):
    def __init__(self, url: str, model: str, api_key: str | None, timeout: float, flag: str) -> None:
        """`flag` is the one that names this model on the server, for messages."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise VocabXError("Write a server's address as http://HOST:PORT/v1, and give any key in VOCABX_API_KEY.")
        self._url = url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
        self._model = model
        self._key = (api_key or "").strip()
        self._timeout = timeout
        self._takes_extras = True
        """Whether the server accepts fields beyond the OpenAI API's."""
        with _without_openai_settings():
            self._client = openai.OpenAI(
                base_url=self._url, api_key=self._key or "none", timeout=timeout, max_retries=0
            )
        with self._explained("models"):
            served = [entry.id for entry in self._client.models.list().data]
        if model not in served:
            raise self._error(f"serves {served}, not {model!r}. Start it with that model, or name it with {flag}")

    def run(self, requests: list[Request]) -> Batch:
        """A batch that meets a busy server is sent again whole, so that no wait is ever timed."""
        attempts = stop_after_attempt(len(RETRY_SECONDS) + 1)
        retrying = Retrying(retry=retry_if_exception_type(_BusyError), wait=_wait, stop=attempts, reraise=True)
        return retrying(self._run, requests)

    def close(self) -> None:
        self._client.close()

    def _run(self, requests: list[Request]) -> Batch:
        requests = list(map(_with_images_in_messages, requests))  # Encoding them is no part of the server's time.
        start = time.perf_counter()
        with ThreadPoolExecutor(len(requests)) as pool:
            completions = list(pool.map(self._complete_or_fail, requests))
        return Batch(time.perf_counter() - start, completions)

    def _complete_or_fail(self, request: Request) -> Completion:
        try:
            try:
                return self._complete(request, self._takes_extras)
            except _BadRequestError:
                if not request.forced:  # The first requests are probes, so they settle what the server takes.
                    raise
                completion = self._complete(request, extras=False)
                if self._takes_extras:
                    self._takes_extras = False
                    warn(f"The server at {self._url} takes only OpenAI's fields, so any repetition penalty stays on.")
                return completion
        except _RequestError as error:
            return Completion("failed", str(error))

    def _complete(self, request: Request, extras: bool) -> Completion:
        start = time.perf_counter()
        first = 0.0
        text = reasoning = ""
        finish = None
        usage: dict[str, Any] = {}
        for event in self._events(request, extras):
            if event.get("model", self._model) != self._model:
                raise self._error(f"answered with the model {event['model']!r}, not {self._model!r}. Check its routing")
            if event.get("system_fingerprint") == _OLLAMA and request.chat and not request.messages:
                raise self._error(
                    "is Ollama, which would apply the chat template a second time to a chat with tools or template "
                    "keywords. Time such data in llama-server, with the same file"
                )
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                message = choice.get("delta") or choice.get("message") or {}
                text += choice.get("text") or message.get("content") or ""
                reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
                finish = choice.get("finish_reason") or finish
                if (text or reasoning) and not first:
                    first = time.perf_counter() - start
        seconds = time.perf_counter() - start
        if not finish:
            raise self._error("broke off an answer", _RequestError)
        if not {"prompt_tokens", "completion_tokens"} <= usage.keys():
            raise self._error("sends no usage counts. It must honour stream_options.include_usage")
        n_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = (usage["prompt_tokens"], n_cached, usage["completion_tokens"])
        whole = f"<think>{reasoning}</think>{text}" if reasoning else text
        return Completion(outcome_of(text, finish), whole, *counts, seconds, first or seconds)

    def _events(self, request: Request, extras: bool) -> Iterator[dict[str, Any]]:
        extra: dict[str, Any] = _NO_PENALTY | ({"ignore_eos": True} if request.forced else {})
        body: dict[str, Any] = {"model": self._model, "max_tokens": request.max_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.messages:
            path = "chat/completions"
            endpoint: Any = self._client.chat.completions
            body["messages"] = request.messages
        else:
            # Only some servers honour `add_special_tokens`. All add a BOS, so they are left to where that is right.
            path = "completions"
            endpoint = self._client.completions
            body["prompt"] = request.without_bos or request.prompt
            extra |= {"add_special_tokens": False} if request.chat and not request.without_bos else {}
        body["extra_body"] = extra if extras else {}
        deadline = time.monotonic() + self._timeout
        with self._explained(path), endpoint.create(**body) as stream:
            for chunk in stream:
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield chunk.to_dict(warnings=False)

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise self._error("refused the API key. Set VOCABX_API_KEY") from None
        except openai.APIStatusError as error:
            if error.status_code in _BUSY:
                busy = cast(_BusyError, self._error(_BUSY[error.status_code], _BusyError))
                asked = error.response.headers.get("Retry-After", "")
                busy.seconds = min(int(asked), _MAX_WAIT_SECONDS) if asked.isdecimal() else 0
                raise busy from None
            kind = _BadRequestError if error.status_code in (400, 422) else _RequestError
            raise self._error(f"answered {error.status_code} to /{path} ({first_line(error)})", kind) from None
        except (openai.APITimeoutError, TimeoutError):
            raise self._error(f"took over {self._timeout:g} s to answer. Raise --timeout") from None
        except openai.APIConnectionError as error:
            cause = first_line(error.__cause__ or error)
            raise self._error(f"cannot be reached ({cause}). Check that it is up") from None
        except Exception as error:  # A stream that breaks raises the HTTP library's own errors.
            cause = first_line(error)
            raise self._error(f"sent a reply that is not the OpenAI API's ({cause})", _RequestError) from None

    def _error(self, what: str, kind: type[VocabXError] = VocabXError) -> VocabXError:
        message = f"The server at {self._url} {what}."
        return kind(message.replace(self._key, "[key]") if self._key else message)


@contextmanager
def _without_openai_settings() -> Iterator[None]:
    """A new client reads the user's keys, account and headers from the environment, and sends them to any server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _with_images_in_messages(request: Request) -> Request:
    if not request.images:
        return request
    if not request.messages:
        raise VocabXError(
            "A chat has images as well as tools or template keywords, and cannot be sent whole to a server. Use "
            "--backend transformers."
        )
    return replace(request, messages=with_data_urls(request.messages, request.images))


def _wait(state: RetryCallState) -> float:
    asked = cast(_BusyError, state.outcome.exception()).seconds if state.outcome else 0
    return max(RETRY_SECONDS[min(state.attempt_number, len(RETRY_SECONDS)) - 1], asked)
