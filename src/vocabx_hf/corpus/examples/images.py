"""The images of a chat. They are kept as they were given, and decoded only when a model needs their pixels."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vocabx_hf.corpus.examples.messages import Message, Part, parts_of
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.hints import Processor

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_PARTS = ("image", "image_url", "input_image")
# Where transformers, OpenAI, Anthropic, Bedrock, Gemini and `datasets` keep an image, or the object that holds it.
_PLACES = ("image", "image_url", "url", "source", "bytes", "base64", "data", "path", "fileUri", "s3Location", "uri")
_BASE64_PLACES = ("bytes", "base64", "data")


@dataclass(frozen=True, repr=False)
class LazyImage:
    source: Path | bytes | Image

    def __repr__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else f"<image {self.digest}>"

    @cached_property
    def digest(self) -> str:
        """Of the file, so that one image is known again on disk and in a table, without decoding it."""
        if isinstance(self.source, bytes):
            content = self.source
        elif isinstance(self.source, Path) and self.source.is_file():
            content = self.source.read_bytes()
        else:
            content = self.open().tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def as_data_url(self) -> str:
        """The pixels that `open` gives, as a server takes them."""
        encoded = io.BytesIO()
        self.open().save(encoded, "PNG")
        return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"

    def open(self) -> Image:
        from PIL import Image, ImageOps

        try:
            if isinstance(self.source, (Path, bytes)):
                file = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
                with Image.open(file) as stored:
                    return ImageOps.exif_transpose(stored).convert("RGB")
            return self.source.convert("RGB")
        except OSError as error:
            name = f"The image {self.source}" if isinstance(self.source, Path) else "An image in the data"
            raise VocabXError(
                f"{name} cannot be read: {first_line(error)}. Put it there as a PNG or a JPEG."
            ) from error


def encode_with_images(
    processor: Processor, texts: Sequence[str], images: Sequence[Sequence[LazyImage]], padding_side: str = "left"
) -> dict[str, Any]:
    """A model's inputs for chats that have been through its template."""
    if not hasattr(processor, "image_processor"):
        raise VocabXError("The data holds images, and the model has no processor for them. Use one that reads images.")
    pixels = [[image.open() for image in each] for each in images]
    options = {"padding": True, "padding_side": padding_side, "add_special_tokens": False, "return_tensors": "pt"}
    return dict(processor(text=list(texts), images=pixels, **options))


def with_data_urls(messages: Sequence[Message], images: Sequence[LazyImage]) -> list[Message]:
    """The messages in OpenAI's form, with each image in the place that `take_images` left for it."""
    waiting = iter(images)

    def filled(part: Part) -> Part:
        if part["type"] != "image":
            return part
        return {"type": "image_url", "image_url": {"url": next(waiting).as_data_url()}}

    return _with_parts(messages, filled)


def _with_parts(messages: Sequence[Message], change: Callable[[Part], Part]) -> list[Message]:
    return [{**each, "content": list(map(change, parts_of(each)))} if parts_of(each) else each for each in messages]


def take_images(
    messages: Sequence[Message], column: Sequence[Any], folder: Path
) -> tuple[list[Message], list[LazyImage]]:
    """The messages with a bare `{"type": "image"}` for each image, and the images in order.

    `column` holds those for the parts that have none of their own. Paths are relative to `folder`.
    """
    waiting = [_lazy_image(each, folder) for each in column]
    if waiting and not any(map(parts_of, messages)):
        messages = _with_places(messages, len(waiting))
    images: list[LazyImage] = []

    def bare(part: Part) -> Part:
        if part["type"] == "text":
            return part
        if part["type"] not in _IMAGE_PARTS:
            raise VocabXError(f"A message holds a part of the type {part['type']!r}. Only text and images are read.")
        if part.keys() & _PLACES:
            images.append(_lazy_image(part, folder))
        elif waiting:
            images.append(waiting.pop(0))
        else:
            raise VocabXError("A message has a place for an image, and no image. Give it in an `images` column.")
        return {"type": "image"}

    messages = _with_parts(messages, bare)
    if waiting:
        raise VocabXError('The example has more images than places for them. Give each a {"type": "image"} part.')
    return messages, images


def _with_places(messages: Sequence[Message], n_images: int) -> list[Message]:
    """As in TRL, images go before the first user's words, unless those mark their places as LLaVA's data does."""
    image = {"type": "image"}
    is_marked = sum(message["content"].count("<image>") for message in messages) == n_images
    first_user = next((message for message in messages if message["role"] == "user"), None)
    placed = []
    for message in messages:
        if is_marked and "<image>" in message["content"]:
            texts = [{"type": "text", "text": text} for text in message["content"].split("<image>")]
            parts = [part for text in texts for part in (image, text) if part.get("text") != ""]
            message = {**message, "content": parts[1:]}
        elif message is first_user and not is_marked:
            message = {**message, "content": [*[image] * n_images, {"type": "text", "text": message["content"]}]}
        placed.append(message)
    return placed


def _lazy_image(value: Any, folder: Path, place: str = "") -> LazyImage:
    if isinstance(value, Mapping):
        place = next((name for name in _PLACES if value.get(name)), "")
        return _lazy_image(value.get(place), folder, place)
    if isinstance(value, bytes) or hasattr(value, "getpixel"):
        return LazyImage(value)
    if not isinstance(value, (str, Path)):
        raise VocabXError("An image is neither pixels, nor encoded data, nor a path. Give it as one of those.")
    text = str(value).removeprefix("file://")
    if text.startswith("data:") or place in _BASE64_PLACES:
        try:
            return LazyImage(base64.b64decode(text.rpartition(",")[2]))
        except ValueError as error:
            raise VocabXError(f"An image's base64 data is broken ({first_line(error)}). Encode it again.") from error
    if "://" in text:
        raise VocabXError(f"The image {text[:100]} is not on this machine. Download it, and give its path.")
    return LazyImage(folder / text)
