import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import AsJson


def verify(
    folder: Annotated[Path, typer.Argument(help="A folder that vocabx wrote.")], as_json: AsJson = False
) -> None:
    """Reload a folder through the stock loaders and check its invariants. Exits 1 if any fails."""
    from vocabx_hf.publish.verify import verify_folder

    outcomes = verify_folder(folder)
    sound = not any(outcome.faults for outcome in outcomes)
    if as_json:
        print(json.dumps({"ok": sound, "invariants": [asdict(outcome) for outcome in outcomes]}, indent=2))
    else:
        for outcome in outcomes:
            verdict = "FAIL" if outcome.faults else "ok" if outcome.applies else "n/a"
            print(f"{verdict:4}  {outcome.number}. {outcome.invariant}", *outcome.faults, sep="\n         ")
    if not sound:
        raise typer.Exit(1)
