"""Names for the Hugging Face objects that the package passes around. Importing them loads none of those libraries."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import datasets
    import peft
    import transformers

Model: TypeAlias = "transformers.PreTrainedModel | peft.PeftModel"
FastTokenizer: TypeAlias = "transformers.PreTrainedTokenizerFast"
Processor: TypeAlias = "transformers.PreTrainedTokenizerFast | transformers.ProcessorMixin"
"""What turns an example into a model's inputs: its tokenizer, or its processor if it reads images."""
AnyTrainer: TypeAlias = "transformers.Trainer"
DataSet: TypeAlias = "datasets.Dataset | datasets.IterableDataset"
