import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vocabx_hf.cli.flags import Encoding, columns_of
from vocabx_hf.errors import needs_train_extra


def calibrate(
    folder: Annotated[Path, typer.Argument(help="An adapted model that another tool trained.")],
    data: Annotated[str, typer.Option(help="The examples that it was trained on.")],
    prompt_column: Annotated[str | None, typer.Option(help="The column that holds prompts.")] = None,
    completion_column: Annotated[str | None, typer.Option(help="The column that holds answers.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt through the chat template.")] = False,
    split: Annotated[str, typer.Option(help="The split of a Hub or saved data set.")] = "train",
    data_config: Annotated[str | None, typer.Option(help="The config of a Hub data set.")] = None,
    encoding: Encoding = None,
) -> None:
    """Calibrate a trained model's head for greedy decoding, in its folder. The callback does this by itself."""
    from vocabx_hf.corpus.reading.sources import Source

    columns = columns_of({"prompt_column": prompt_column, "completion_column": completion_column})
    examples = list(Source(data, columns, data_config, split, encoding=encoding, chat=chat))
    with redirect_stdout(sys.stderr), needs_train_extra("`vocabx calibrate`"):
        from vocabx_hf.training.recipes.calibrate import calibrate_folder

        has_changed = calibrate_folder(folder, examples)
    print(f"{folder} is calibrated{'' if has_changed else ' already'}.", file=sys.stderr)
