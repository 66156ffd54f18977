"""Turns text into tokens and back: as UTF-8 bytes, or through a Hugging Face tokenizer."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError, import_extra, summarize

END_TOKEN = 1
"""Of an encoder-decoder's text, in which 0 is padding."""


class Codec:
    """Bytes, unless it is given a `tokenizers.Tokenizer`. Each token is `n_reserved_ids` higher than those are."""

    def __init__(self, tokenizer: Any = None, n_reserved_ids: int = 0) -> None:
        self._packed = tokenizer and zlib.compress(tokenizer.to_str().encode())
        self._tokenizer = tokenizer = tokenizer and tokenizer.compile()
        self._offset = n_reserved_ids
        self.vocab_size: int = n_reserved_ids + (256 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1)
        self.dtype = np.dtype(np.uint8 if tokenizer is None and not n_reserved_ids else np.int32)

    def encode(self, text: str) -> npt.NDArray[Any]:
        if self._tokenizer is None:
            return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(self.dtype) + self._offset
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, self.dtype) + self._offset

    def encode_sequence(self, text: str) -> npt.NDArray[Any]:
        """For an encoder-decoder: with the end token."""
        tokens = self.encode(text)
        if tokens.min(initial=END_TOKEN + 1) <= END_TOKEN:
            raise UsageError(
                f"The text {text!r:.100} has token {tokens.min()}, which stands for padding or the end. "
                "Remove it, or set n_reserved_ids to 2."
            )
        return np.append(tokens, self.dtype.type(END_TOKEN))

    def decode(self, tokens: Sequence[int]) -> str:
        own = [token - self._offset for token in tokens if token >= self._offset]
        if self._tokenizer is None:
            return bytes(own).decode(errors="replace")
        return self._tokenizer.decode(own, skip_special_tokens=False)

    def to_plain(self) -> dict[str, Any]:
        """A checkpoint holds the whole tokenizer, so that sampling needs no other file."""
        return {"tokenizer": self._packed} | ({"n_reserved_ids": self._offset} if self._offset else {})


def codec_from_plain(plain: dict[str, Any]) -> Codec:
    packed = plain["tokenizer"]
    tokenizer = packed and _tokenizer_class().from_str(zlib.decompress(packed).decode())
    return Codec(tokenizer, plain.get("n_reserved_ids", 0))


def open_codec(tokenizer: Any, n_reserved_ids: int = 0) -> Codec:
    """Takes None, a `tokenizer.json` or its folder, a name on the Hugging Face hub, or a tokenizer itself."""
    if tokenizer is None:
        return Codec(None, n_reserved_ids)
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
    return Codec(own, n_reserved_ids)


def _tokenizer_class() -> Any:
    return import_extra("tokenizers", "tokenizers", "A tokenizer").Tokenizer
