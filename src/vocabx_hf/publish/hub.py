"""Publish a verified folder to the Hub, in one commit."""

import json
import re
import shlex
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import (
    ADAPTER_FILES,
    MODEL_FILES,
    REPORT_FILE,
    STALE_FILES,
    WEIGHT_FILES,
    has_weights,
    model_files,
)
from vocabx_hf.progress import warn
from vocabx_hf.publish.licences import LICENCE_FILES
from vocabx_hf.publish.rendering import is_current, update_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report

T = TypeVar("T")

RETRY_SECONDS = (1, 3, 9)
# The Hub counts requests in windows of five minutes.
_MAX_WAIT_SECONDS = 300
_ADVICE = {
    401: "the Hub refused the token{said}. Run `hf auth login`",
    403: "the Hub forbade it{said}. Use a token with write access, or a repo of your own",
    429: "the Hub is limiting the rate of requests{said}. Wait a few minutes",
}
_FULL = re.compile(r"quota|storage|limit", re.IGNORECASE)
_HTTP_CLIENTS = ("httpx", "httpcore", "requests", "urllib3")
# Left from an earlier push, these would load with the new files and give wrong answers.
_OUTDATED = (
    *WEIGHT_FILES, *STALE_FILES, *ADAPTER_FILES, "tekken.json", "chat_template.json", "*.gguf", "Modelfile", "template",
    "params",
)  # fmt: skip


def create_repo(repo_id: str, private: bool, token: str | None) -> str:
    """Returns the id in full. A repo that exists keeps its visibility. Raises unless the token may write to it."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise VocabXError(f"{repo_id!r} is not a repo id. Write it as NAME or OWNER/NAME.") from error
    if not (token or get_token()):
        raise VocabXError("Pushing to the Hub needs a token, and none is set. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    full_id = _retried(lambda: api.create_repo(repo_id, private=private, exist_ok=True).repo_id)
    # Any token that can read a repo gets past its creation. Asking how to upload a file needs more, and sends none.
    _retried(lambda: api.preupload_lfs_files(full_id, [CommitOperationAdd("config.json", b"{}")]))
    return full_id


def push_folder(
    folder: Path,
    repo_id: str,
    *,
    private: bool = True,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
    allow_worse: bool = False,
) -> CommitInfo:
    """Verify the folder, and send its model files and no others."""
    assert_valid(folder)
    report = stored_report(str(folder))
    if report is None:
        raise VocabXError(f"{folder} has no {REPORT_FILE}. Give it one with `vocabx repair`.")
    if report.evaluation and report.is_worse and not allow_worse:
        raise VocabXError(
            f"The model in {folder} was judged worse than its control. {report.evaluation['reason']} To publish it "
            "all the same, with that verdict on its card, pass --allow-worse."
        )
    if not is_current(folder / "README.md"):
        update_report(report, folder)
    api = HfApi(token=token)
    try:
        full_id = create_repo(repo_id, private, token)
        if revision:
            _retried(lambda: api.create_branch(full_id, branch=revision, exist_ok=True))
        present = _retried(lambda: api.list_repo_files(full_id, revision=revision))
        if not has_weights(folder) and "config.json" in present:
            raise VocabXError(
                f"{full_id} holds a model that this folder, which has no weights, would break. Use another repo."
            )
        message = message or "Add the model, its vocabulary and its report"
        # `upload_folder` may split its work into several commits, between which the repo would load wrongly.
        return _retried(
            lambda: api.create_commit(full_id, _operations(folder, present), commit_message=message, revision=revision)
        )
    except VocabXError as error:
        command = ["vocabx", "push", str(folder), repo_id, *(() if private else ["--public"])]
        command += ["--revision", revision] if revision else []
        command += ["--allow-worse"] if allow_worse else []
        raise VocabXError(f"{error} The folder is whole. To finish, run: {shlex.join(command)}") from error


def _operations(folder: Path, present: list[str]) -> list[CommitOperationAdd | CommitOperationDelete]:
    paths = [*model_files(folder, (*MODEL_FILES, *LICENCE_FILES)), *folder.glob("additional_chat_templates/*.jinja")]
    paths += _gguf_files(folder)
    added: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    if "Modelfile" in added:
        added |= _for_ollama((folder / "Modelfile").read_text(encoding="utf-8"))
    outdated = [name for name in present if "/" not in name and any(fnmatch(name, each) for each in _OUTDATED)]
    return [
        *(CommitOperationDelete(name) for name in outdated if name not in added),
        *(CommitOperationAdd(name, path) for name, path in added.items()),
    ]


def _for_ollama(modelfile: str) -> dict[str, bytes]:
    """`ollama run hf.co/…` reads no Modelfile. Without these two files, the Hub gives it a template of its own."""
    parameters = re.findall(r"^PARAMETER (\w+) (-?\d+(?:\.\d+)?)$", modelfile, re.MULTILINE)
    files = {"params": json.dumps({name: json.loads(value) for name, value in parameters})}
    template = re.search(r'^TEMPLATE """(.*?)"""', modelfile, re.MULTILINE | re.DOTALL)
    if template:
        files["template"] = template[1]
    return {name: text.encode() for name, text in files.items()}


def _gguf_files(folder: Path) -> list[Path]:
    """A GGUF file that is older than the weights beside it was made from others, and stays behind."""
    saved = max((path.stat().st_mtime for path in model_files(folder, WEIGHT_FILES)), default=0)
    files = model_files(folder, ("*.gguf",))
    current = [path for path in files if path.stat().st_mtime >= saved]
    for path in set(files) - set(current):
        warn(f"{path.name} is older than the weights, and is not pushed. Export it again.")
    return [*current, *model_files(folder, ("Modelfile",))] if current else []


def _retried(request: Callable[[], T]) -> T:
    """Try again after a rate limit, a server's error or a lost connection."""
    attempts = stop_after_attempt(len(RETRY_SECONDS) + 1)
    try:
        return Retrying(retry=retry_if_exception(_may_pass), stop=attempts, wait=_wait, reraise=True)(request)
    except Exception as error:  # The client raises those of requests or of httpx, by version.
        raise VocabXError(f"The push to the Hub failed: {_explain(error)}.") from error


def _explain(error: BaseException) -> str:
    answer = _answer(error)
    words = " ".join(str(getattr(answer, "server_message", None) or error).split()).rstrip(".") or type(error).__name__
    if answer is None:
        return f"no connection held ({words})" if _lost_connection(error) else words
    status = answer.response.status_code
    if status == 403 and _FULL.search(words):
        return f"the account is at a limit ({words}). Free some storage, or push to another account"
    otherwise = "the server failed{said}" if status >= 500 else "the Hub rejected it{said}"
    return _ADVICE.get(status, otherwise).format(said=f" ({words})")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client wraps some errors in a RuntimeError or a ValueError."""
    while error:
        yield error
        error = error.__cause__


def _answer(error: BaseException | None) -> Any:
    """The error that holds the Hub's response, if there was one."""
    return next((each for each in _causes(error) if getattr(each, "response", None) is not None), None)


def _lost_connection(error: BaseException) -> bool:
    return any(
        isinstance(each, (ConnectionError, TimeoutError)) or type(each).__module__.startswith(_HTTP_CLIENTS)
        for each in _causes(error)
    )


def _may_pass(error: BaseException) -> bool:
    if answer := _answer(error):
        return answer.response.status_code >= 500 or answer.response.status_code == 429
    return _lost_connection(error)


def _wait(state: RetryCallState) -> float:
    answer = _answer(state.outcome.exception() if state.outcome else None)
    headers = answer.response.headers if answer else {}
    asked = re.findall(r"^\d+$", headers.get("Retry-After", ""))
    if answer and answer.response.status_code == 429:  # Other responses carry this header too.
        asked += re.findall(r"\bt=(\d+)", headers.get("RateLimit", ""))
    scheduled = RETRY_SECONDS[min(state.attempt_number, len(RETRY_SECONDS)) - 1]
    return max([scheduled, *(min(int(seconds), _MAX_WAIT_SECONDS) for seconds in asked)])
