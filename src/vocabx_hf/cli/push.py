import json
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson


def push(
    folder: Annotated[Path, typer.Argument(help="A folder that vocabx wrote.")],
    repo_id: Annotated[str, typer.Argument(help="NAME or OWNER/NAME on the Hub.")],
    public: Annotated[bool, typer.Option("--public/--private", help="Who can see a new repo.")] = False,
    revision: Annotated[str | None, typer.Option(help="The branch to commit to.")] = None,
    allow_worse: Annotated[
        bool, typer.Option("--allow-worse", "--force", help="Push even a model that was judged worse than its control.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Verify a folder, then publish its model, tokenizer and report in one commit."""
    from vocabx_hf.publish.hub import push_folder

    address = push_folder(folder, repo_id, private=not public, revision=revision, allow_worse=allow_worse).commit_url
    print(json.dumps({"commit": address}) if as_json else f"Pushed {address}")
