import typer

from vocabx_hf.errors import needs_train_extra


def sft(context: typer.Context) -> None:
    """Run a `trl sft` command line or YAML file, with the callback added."""
    with needs_train_extra("`vocabx sft`"):
        from vocabx_hf.training.recipes.sft_script import launch

    launch(context.args)
