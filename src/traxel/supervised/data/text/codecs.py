"""Turns text into tokens and back: as UTF-8 bytes, or through a Hugging Face tokenizer."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, import_extra, summarize


class Codec:
    """Bytes, unless it is given a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._packed = tokenizer and zlib.compress(tokenizer.to_str().encode())
        self._tokenizer = tokenizer = tokenizer and tokenizer.compile()
        self.vocab_size: int = 256 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
        self.dtype = np.dtype(np.uint8 if tokenizer is None else np.int32)

    def encode(self, text: str) -> npt.NDArray[Any]:
        if self._tokenizer is None:
            return np.frombuffer(text.encode(errors="surrogateescape"), self.dtype)
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, self.dtype)

    def decode(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return bytes(tokens).decode(errors="replace")
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def to_plain(self) -> dict[str, bytes | None]:
        """A checkpoint holds the whole tokenizer, so that sampling needs no other file."""
        return {"tokenizer": self._packed}


def codec_from_plain(plain: dict[str, bytes | None]) -> Codec:
    packed = plain["tokenizer"]
    return Codec(packed and _tokenizer_class().from_str(zlib.decompress(packed).decode()))


def open_codec(tokenizer: Any) -> Codec:
    """Takes None, a `tokenizer.json` or its folder, a name on the Hugging Face hub, or a tokenizer itself."""
    if tokenizer is None:
        return Codec()
    loader = _tokenizer_class()
    try:
        if not isinstance(tokenizer, str | os.PathLike):
            own = loader.from_str(getattr(tokenizer, "backend_tokenizer", tokenizer).to_str())
        elif (path := Path(tokenizer).expanduser()).exists() or path.suffix == ".json" or path.is_absolute():
            own = loader.from_str((path / "tokenizer.json" if path.is_dir() else path).read_text("utf-8-sig"))
        else:
            own = loader.from_pretrained(str(tokenizer))
    except Exception as error:
        raise UsageError(
            f"Cannot load the tokenizer {tokenizer!r:.200} ({summarize(error)}). "
            "Give a tokenizer.json, its folder, a name on the Hugging Face hub, or a fast tokenizer."
        ) from error
    # Many come set up for short inputs, and would drop most of a book.
    own.truncation = own.padding = None
    return Codec(own)


def _tokenizer_class() -> Any:
    return import_extra("tokenizers", "tokenizers", "A tokenizer").Tokenizer
