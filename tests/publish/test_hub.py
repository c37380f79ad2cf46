"""The real client and the real `hf` command, against a Hub on the loopback interface."""

import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys
import transformers.utils.hub
from hub import READ_TOKEN, TOKEN, Hub, Repo
from huggingface_hub import HfApi, ModelCard, constants, file_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from peft import LoraConfig
from trainers import config, sft
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTTrainer

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.publish import hub as publishing
from vocabx_hf.publish.hub import _operations
from vocabx_hf.tokenizer import loading
from vocabx_hf.training.saving import export

TEXT = toys.texts(toys.tickets(1))[0]
STRANGER = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
ids = AutoTokenizer.from_pretrained(sys.argv[1]).encode(sys.argv[2])
print(json.dumps([ids, AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.tensor([ids])).logits[0, -1].tolist()]))
"""


def loopback_only(resolve):
    """A client that escaped the redirection fails its test, and reaches no other host."""

    def guarded(host, *arguments, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"A request was about to go to {host}.")
        return resolve(host, *arguments, **keywords)

    return guarded


@pytest.fixture
def hub(monkeypatch, tmp_path):
    getattr(transformers.utils.hub, "hf_api", bool)()  # Made on first use, so make it before the redirection.
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        for name, value in (settings | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}).items():
            monkeypatch.setenv(name, value)
        # The client read these when it was imported, and transformers keeps a client of its own.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Older clients keep a copy there.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        gc.unfreeze()  # Frozen objects are not listed.
        for client in (found for found in gc.get_objects() if type(found) is HfApi):
            monkeypatch.setattr(client, "endpoint", server.url)
        gc.freeze()
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo))
        monkeypatch.setattr(publishing, "RETRY_SECONDS", (0, 0))
        yield server
        server.shutdown()


@pytest.fixture
def folder(adapted_folder, tmp_path):
    return shutil.copytree(adapted_folder, tmp_path / "my model")


def pushing_trainer(folder, make=SFTTrainer, **changes):
    tokenizer = toys.tokenizer()
    args = config(folder, push_to_hub=True, hub_model_id="me/called", **changes)
    return sft(toys.model(tokenizer, "qwen2"), tokenizer, toys.tickets(60), args, make, callbacks=[VocabXCallback()])


def test_three_routes_give_the_same_repo_and_a_stranger_loads_it(hub, vocabx, tmp_path):
    pushing_trainer(folder := tmp_path / "out").train()
    assert vocabx("push", folder, "pushed")[0] == 0
    subprocess.run([Path(sys.executable).with_name("hf"), "upload", "me/uploaded", folder], check=True, timeout=120)
    called, pushed, uploaded = (hub.repos[f"me/{name}"] for name in ("called", "pushed", "uploaded"))
    del uploaded.files["vocabx_seen.bin"]  # The digests of the training prompts, which our own pushes leave behind.
    assert called.files == pushed.files == uploaded.files
    assert {"model.safetensors", "tokenizer.json", "vocabx_report.json", "README.md"} <= called.files.keys()
    assert [(repo.private, repo.n_commits) for repo in (called, pushed)] == [(True, 1), (True, 1)]

    ids, logits = json.loads(subprocess.check_output([sys.executable, "-c", STRANGER, "me/called", TEXT], timeout=120))
    assert ids == AutoTokenizer.from_pretrained(folder).encode(TEXT)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, -1]
    torch.testing.assert_close(torch.tensor(logits), expected)


def test_stray_files_and_checkpoints_stay_behind_and_the_users_card_survives(hub, vocabx, tmp_path):
    (folder := tmp_path / "out").mkdir()
    for name in (".env", "train.jsonl", "run.log"):
        (folder / name).write_text("private")
    (folder / "README.md").write_text("---\ntags: [support]\n---\nMy own words.\n")
    trainer = pushing_trainer(folder, save_strategy="steps", save_steps=1, hub_private_repo=False)
    trainer.train()
    assert hub.repos["me/called"].n_commits == 1
    trainer.push_to_hub(tags="tickets")
    assert vocabx("push", folder, "me/pushed", "--public")[0] == 0
    assert hub.repos.keys() == {"me/called", "me/pushed"}
    for repo in hub.repos.values():
        assert not repo.private
        assert not [path for path, content in repo.files.items() if content == b"private" or "/" in path]
        assert all(
            words in repo.files["README.md"]
            for words in (b"My own words.", b"- support", b"- tickets", b"## Relative cost")
        )


@pytest.mark.parametrize("fault", [429, 500, 503, "drop"])
def test_a_passing_fault_is_retried(fault, hub, vocabx, folder):
    hub.faults = [fault]
    assert vocabx("push", folder, "me/model")[0] == 0
    assert hub.repos["me/model"].n_commits == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no token", "hf auth login"),
        ("wrong token", "refused the token"),
        (403, "write access"),
        (429, "rate"),
        (500, "server failed"),
        ("drop", "no connection held"),
        ((400, "The file is too large", {}), "rejected it (The file is too large)"),
        ((403, "Private storage limit reached", {}), "(Private storage limit reached). Free some storage"),
    ],
)
def test_a_lasting_fault_gives_one_message_with_the_command_that_finishes(fault, message, hub, vocabx, folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    if fault in ("no token", "wrong token"):
        os.environ["HF_TOKEN"] = "" if fault == "no token" else "wrong"
    else:
        hub.faults = [fault] * 20
    code, _, err = vocabx("push", folder, "me/model")
    assert (code, f"\n{err}".count("\nError: "), "Traceback" in err) == (2, 1, False)
    assert message in err
    assert err.endswith(f"vocabx push '{folder}' me/model\n")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_damaged_folder_is_not_sent(hub, vocabx, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    assert "invariant 6" in vocabx("push", folder, "me/model")[2]
    assert not hub.repos


def test_weights_of_an_earlier_push_do_not_linger(hub, vocabx, folder):
    assert vocabx("push", folder, "me/model")[0] == 0
    hub.repos["me/model"].files |= {"adapter_config.json": b"{}", "LICENSE": b"theirs"}
    assert vocabx("push", folder, "me/model")[0] == 0
    assert {"adapter_config.json", "LICENSE"} & hub.repos["me/model"].files.keys() == {"LICENSE"}


def test_the_callback_notices_a_missing_token_before_training(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(VocabXError, match="needs a token"):
        pushing_trainer(tmp_path / "out")


def test_a_push_that_fails_after_training_loses_nothing(hub, vocabx, tmp_path):
    hub.faults = [500] * 20
    with pytest.raises(VocabXError, match="To finish, run: vocabx push"):
        pushing_trainer(tmp_path / "out").train()
    hub.faults = []
    assert vocabx("push", tmp_path / "out", "me/called")[0] == 0


def test_a_tokenizer_alone_is_not_pushed_over_a_model(hub, vocabx, folder):
    assert vocabx("push", folder, "me/model")[0] == 0
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / name).unlink()
    assert "no weights" in vocabx("push", folder, "me/model")[2]
    assert hub.repos["me/model"].n_commits == 1
    assert vocabx("push", folder, "me/tokenizer")[0] == 0


def test_a_token_that_only_reads_an_existing_repo_is_refused_before_training(hub, tmp_path):
    hub.repos["me/called"] = Repo(private=True)
    with pytest.raises(VocabXError, match=r"You must use a write token.*write access"):
        pushing_trainer(tmp_path / "out", hub_token=READ_TOKEN)


def test_a_rejected_card_and_a_local_error_are_shown_as_they_are_and_not_retried(hub, vocabx, folder, monkeypatch):
    card = (folder / "README.md").read_text()
    (folder / "README.md").write_text(card.replace("---\n", "---\nbase_model: not an id\n", 1))
    err = vocabx("push", folder, "me/model")[2]
    assert ("not a valid model id" in err, "connection" in err) == (True, False)
    assert hub.requests.count("/api/validate-yaml") == 1

    monkeypatch.setattr(publishing, "_operations", lambda *_: (folder / "gone").read_bytes())
    assert "failed: [Errno 2] No such file" in vocabx("push", folder, "me/model")[2]


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub, vocabx, folder, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    hub.faults = [(429, "Slow down", {"RateLimit": '"api";r=0;t=137'})]
    assert vocabx("push", folder, "me/model")[0] == 0
    assert 137 <= max(waits) < 140


def test_saving_and_pushing_after_training_repeat_nothing_until_the_model_changes(hub, tmp_path, monkeypatch):
    class Mine(SFTTrainer):
        def push_to_hub(self, *arguments, **keywords):
            addresses.append(super().push_to_hub(*arguments, **keywords))

    addresses, exports, stock = [], [], export.export_model
    monkeypatch.setattr(export, "export_model", lambda *a, **k: exports.append(stock(*a, **k)))
    trainer = pushing_trainer(tmp_path / "out", Mine)
    (tmp_path / "out" / ".env").write_text("private")
    trainer.train()
    trainer.save_model()
    trainer.push_to_hub()
    repo = hub.repos["me/called"]
    assert (len(exports), repo.n_commits, len(addresses), len({commit.oid for commit in addresses})) == (
        2,
        1,
        3,
        1,
    )  # One is the control.
    assert ".env" not in repo.files

    trainer.model.lm_head.weight.data[7] += 1
    trainer.push_to_hub()
    trainer.model.generation_config.max_new_tokens = 9
    trainer.push_to_hub()
    assert (len(exports), repo.n_commits) == (4, 3)
    assert b'"max_new_tokens": 9' in repo.files["generation_config.json"]


def test_the_bases_licence_is_read_at_its_revision_with_its_token_and_published(
    hub, base_folder, tmp_path, monkeypatch
):
    files = {path.name: path.read_bytes() for path in base_folder.iterdir()}
    hub.repos["me/base"] = Repo(True, files | {"LICENSE": b"The base's terms", "NOTICE.txt": b"A notice"}, 1)
    model, tokenizer = (kind.from_pretrained(base_folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    model.name_or_path = model.config.name_or_path = tokenizer.name_or_path = "me/base"
    monkeypatch.delenv("HF_TOKEN")
    (folder := tmp_path / "out").mkdir()
    (folder / "LICENSE").write_text("My terms")
    access = {"model_init_kwargs": {"revision": "v1", "token": READ_TOKEN}, "hub_token": TOKEN}
    args = config(folder, push_to_hub=True, hub_model_id="me/called", **access)
    sft(model, tokenizer, toys.tickets(60), args, callbacks=[VocabXCallback()]).train()
    pushed = hub.repos["me/called"].files
    assert [pushed[name] for name in ("LICENSE", "BASE_LICENSE", "NOTICE.txt")] == [
        b"My terms",
        b"The base's terms",
        b"A notice",
    ]
    assert b"license: apache-2.0" in pushed["README.md"]
    assert not [path for path in hub.requests if "me/base" in path and "/main" in path]


def test_an_adapters_card_says_what_it_is_and_names_no_path(hub, vocabx, base_folder, tmp_path):
    args, lora = (
        config(tmp_path / "out", save_strategy="steps", save_steps=3),
        LoraConfig(r=2, target_modules=["q_proj"]),
    )
    sft(
        str(base_folder), None, toys.tickets(60), args, peft_config=lora, callbacks=[VocabXCallback(own_answers=False)]
    ).train()
    assert vocabx("push", tmp_path / "out" / "checkpoint-3", "me/adapter")[0] == 0
    text = hub.repos["me/adapter"].files["README.md"].decode()
    assert not [words for words in (str(base_folder), "More Information Needed", "This tokenizer") if words in text]
    assert ("This is an adapter for" in text, ModelCard(text).data.library_name) == (True, "peft")


def test_a_gguf_file_is_pushed_unless_it_is_older_than_the_weights(hub, vocabx, folder):
    for name in ("new.gguf", "old.gguf", "Modelfile"):
        (folder / name).write_text("made up")
    os.utime(folder / "old.gguf", (0, 0))
    assert vocabx("push", folder, "me/model")[0] == 0
    assert {"new.gguf", "old.gguf", "Modelfile"} & hub.repos["me/model"].files.keys() == {"new.gguf", "Modelfile"}


def test_a_failed_download_is_an_error_and_an_absent_file_is_none(monkeypatch):
    def fail(error):
        def download(*_, **__):
            raise error

        monkeypatch.setattr(loading, "hf_hub_download", download)

    def from_a_mirror(status):
        error = LocalEntryNotFoundError("Not located")
        error.__cause__ = OSError(status)
        error.__cause__.response = SimpleNamespace(status_code=status)
        return error

    monkeypatch.setattr(loading.constants, "HF_HUB_OFFLINE", False)
    fail(EntryNotFoundError("No such file"))
    assert loading.repo_config("me/model", "config.json") == {}
    fail(from_a_mirror(404))
    assert loading.repo_config("me/model", "config.json") == {}
    for error in (ConnectionError("Reset"), LocalEntryNotFoundError("No route"), from_a_mirror(503)):
        fail(error)
        for read in (loading.stored_report, loading.describe_base):
            with pytest.raises(VocabXError, match="have not downloaded"):
                read("me/model")


def test_a_push_has_ollamas_files_and_removes_a_gguf_of_earlier_weights(adapted_folder, vocabx, tmp_path):
    folder = shutil.copytree(adapted_folder, tmp_path / "model")
    assert vocabx("export", folder, "--format", "gguf", "-o", folder / "new.gguf", "--allow-mismatch")[0] == 0
    operations = {each.path_in_repo: each for each in _operations(folder, ["old.gguf", "notes.txt"])}
    assert type(operations["old.gguf"]).__name__ == "CommitOperationDelete" and "notes.txt" not in operations
    assert b".Messages" in operations["template"].path_or_fileobj and "new.gguf" in operations
    assert json.loads(operations["params"].path_or_fileobj) == {"temperature": 0, "repeat_penalty": 1}
