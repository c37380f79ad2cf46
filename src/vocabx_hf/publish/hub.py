"""Publish a verified folder to the Hub, in one commit."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import ADAPTER_FILES, MODEL_FILES, REPORT_FILE, WEIGHT_FILES, has_weights
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import require_sound
from vocabx_hf.vocabulary.adapted import STALE_FILES
from vocabx_hf.vocabulary.origin import stored_report

T = TypeVar("T")

RETRY_SECONDS = (1, 3, 9)
_MAX_RETRY_AFTER = 60
_ADVICE = {
    401: "the Hub refused the token. Run `hf auth login`",
    403: "the token may not write to this repo. Use a token with write access, or a repo of your own",
    429: "the Hub is limiting the rate of requests. Wait a few minutes",
}


def check_can_push(repo_id: str, token: str | None) -> None:
    """What can be known to fail without asking the Hub."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise VocabXError(f"{repo_id!r} is not a repo id. Write it as NAME or OWNER/NAME.") from error
    if not (token or get_token()):
        raise VocabXError("Pushing to the Hub needs a token, and none is set. Run `hf auth login`, or set HF_TOKEN.")


def create_repo(repo_id: str, private: bool, token: str | None) -> str:
    """Returns the id in full. A repo that exists keeps its visibility."""
    check_can_push(repo_id, token)
    return _retried(lambda: HfApi(token=token).create_repo(repo_id, private=private, exist_ok=True).repo_id)


def push_folder(
    folder: Path,
    repo_id: str,
    *,
    private: bool = True,
    token: str | None = None,
    revision: str | None = None,
    message: str | None = None,
) -> str:
    """Verify the folder, send its model files and no others, and return the commit's address."""
    require_sound(folder)
    report = stored_report(str(folder))
    if report is None:
        raise VocabXError(f"{folder} has no {REPORT_FILE}. Save it again with the tokenizer that vocabx returned.")
    if not (folder / "README.md").exists():
        write_report(report, folder)
    api = HfApi(token=token)
    try:
        full_id = create_repo(repo_id, private, token)
        if not has_weights(folder) and "config.json" in _retried(lambda: api.list_repo_files(full_id)):
            raise VocabXError(
                f"{full_id} holds a model that this folder, which has no weights, would break. Use another repo."
            )
        if revision:
            _retried(lambda: api.create_branch(full_id, branch=revision, exist_ok=True))
        return _retried(
            lambda: api.upload_folder(
                repo_id=full_id,
                folder_path=folder,
                revision=revision,
                commit_message=message or "Add the model, its vocabulary and its report",
                allow_patterns=[*MODEL_FILES, "additional_chat_templates/*.jinja"],
                ignore_patterns=["model-*/*"],
                # Left from an earlier push, these would load with the new files and give wrong answers.
                delete_patterns=[*WEIGHT_FILES, *STALE_FILES, *ADAPTER_FILES],
            )
        )
    except VocabXError as error:
        command = ["vocabx", "push", str(folder), repo_id, *(() if private else ["--public"])]
        command += ["--revision", revision] if revision else []
        raise VocabXError(f"{error} The folder is whole. To finish, run: {shlex.join(command)}") from error


def _retried(request: Callable[[], T]) -> T:
    """Try again after a rate limit, a server's error or a lost connection."""
    waits = list(RETRY_SECONDS)
    while True:
        try:
            return request()
        except Exception as error:  # The client raises those of requests or of httpx, by version.
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", 0)
            if not waits or (0 < status < 500 and status != 429) or (not status and isinstance(error, ValueError)):
                cause = (
                    _ADVICE.get(status)
                    or f"{'the server failed' if status else 'no connection held'} ({first_line(error)})"
                )
                raise VocabXError(f"The push to the Hub failed: {cause}.") from error
            asked = response.headers.get("Retry-After", "") if response is not None else ""
            time.sleep(max(waits.pop(0), min(int(asked), _MAX_RETRY_AFTER) if asked.isdigit() else 0))
