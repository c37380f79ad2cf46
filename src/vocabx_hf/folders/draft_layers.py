"""A model's own layers for multi-token prediction (MTP), from which runtimes draft.

transformers loads a model without them, so a save leaves a config that names layers which the weights lack.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

# Each family has its own name for the number of these layers.
_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_OWN_PREFIX = re.compile(r"(?:^|\.)mtp[._]")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def lacks_draft_layers(config: Mapping[str, Any], tensor_names: Iterable[str]) -> bool:
    """Whether a config.json names draft layers of which the weights have none."""
    text_config = config.get("text_config") or config
    if not any(each.get(name) for each in (config, text_config) for name in _COUNTS):
        return False
    n_layers = text_config.get("num_hidden_layers")
    for name in tensor_names:
        # GLM and DeepSeek store them as the layers after the last.
        layer = None if re.search("vision|visual|audio", name) else _LAYER_NUMBER.search(name)
        if _OWN_PREFIX.search(name) or (layer and int(layer[1]) == n_layers):
            return False
    return True


def without_draft_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    """A count becomes 0 and is not left out, since some families default to 1.

    >>> without_draft_layers({"text_config": {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}})
    {'text_config': {'num_mtp_layers': 0}}
    """
    cleared: dict[str, Any] = {}
    for name, value in config.items():
        if name in _COUNTS:
            cleared[name] = 0
        elif name == "text_config" and value:
            cleared[name] = without_draft_layers(value)
        elif not name.startswith("mtp"):
            cleared[name] = value
    return cleared


def tensor_names(folder: Path) -> Iterator[str]:
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "np") as file:
            yield from file.keys()
