"""Text files, as windows of tokens for a language model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.supervised.data.described import Described
from traxel.supervised.data.files.reading import spooled
from traxel.supervised.data.pipeline import Inputs
from traxel.supervised.data.text.codecs import Codec, open_codec
from traxel.supervised.data.text.folders import list_files
from traxel.supervised.data.text.lines import read_blocks

_DEFAULT_EVAL_FRACTION = 0.1


class TextWindows(Described):
    """Each window is its own target."""

    @classmethod
    def of(cls, codec: Codec, windows: npt.NDArray[Any], *weights: npt.NDArray[Any]) -> Self:
        made = cls((windows, windows, *weights))
        made.codec = codec
        return made


def text_files(
    paths: Any,
    length: int = 128,
    batch_size: int = 16,
    tokenizer: Any = None,
    eval_paths: Any = None,
    eval_fraction: float | None = None,
    encoding: str = "utf-8",
    eval_batch_size: int | None = None,
) -> Inputs:
    """Returns the `Inputs` for a language model, from text files.

    Training sees windows from every offset. Evaluation cuts its text into windows, so each token counts once.

    Args:
      paths (path | list[path]): Files and folders, which are joined in order. A folder gives the `.txt` files in it and
        its subfolders, linked ones too, but no hidden ones. A file may be compressed by gzip, bzip2 or xz.
      length: The tokens in a window.
      batch_size: The windows in one update.
      tokenizer (str | path | Tokenizer | None): A `tokenizer.json`, its folder, a name on the Hugging Face hub, or a
        fast tokenizer; these need the `tokenizers` extra. None means UTF-8 bytes. Checkpoints hold it.
      eval_paths (path | list[path] | None): The held-out text, in the form of `paths`.
      eval_fraction: Without `eval_paths`, the fraction at the end of the text that is held out. None means 0.1.
      encoding: The encoding of files without a byte-order mark, such as 'cp1252'.
      eval_batch_size: The windows in one batch of evaluation. None means `batch_size`.
    """
    length, codec = checks.check_count("length", length), open_codec(tokenizer)
    encoding = checks.text("encoding", encoding)
    if eval_paths is not None and eval_fraction is not None:
        raise UsageError("eval_fraction would be ignored, because eval_paths is set. Set one of them to None.")
    files, eval_files = list_files("paths", paths), None if eval_paths is None else list_files("eval_paths", eval_paths)
    if shared := set(map(Path.resolve, files)).intersection(map(Path.resolve, eval_files or ())):
        raise UsageError(f"{min(shared)} is among both paths and eval_paths, so it is not held out. Move it.")
    tokens = _read_tokens("paths", files, codec, encoding, length, n_needed=length)
    n_training = len(tokens) - length
    if eval_paths is None:
        share = _DEFAULT_EVAL_FRACTION if eval_fraction is None else checks.number(0, 1)("eval_fraction", eval_fraction)
        n_training -= round(share * n_training)
    if n_training < length:
        raise UsageError(f"The text leaves {n_training} tokens to train on, and length is {length}. Give more text.")
    training = TextWindows.of(codec, np.lib.stride_tricks.sliding_window_view(tokens[:n_training], length))
    held_out = (
        tokens[n_training:] if eval_files is None else _read_tokens("eval_paths", eval_files, codec, encoding, length)
    )
    if (n_held_out := len(held_out) - length) == 0:
        return Inputs(training, None, batch_size, eval_batch_size)
    windows = held_out[: n_held_out + -n_held_out % length].reshape(-1, length)
    is_real = np.ones(windows.shape, bool)
    is_real.flat[n_held_out:] = False
    return Inputs(training, TextWindows.of(codec, windows, is_real), batch_size, eval_batch_size or batch_size)


def _read_tokens(
    setting: str, files: Sequence[Path], codec: Codec, encoding: str, n_padding: int, n_needed: int = 1
) -> npt.NDArray[Any]:
    def pieces() -> Iterator[bytes]:
        n_tokens = 0
        for tokens in (codec.encode(block) for path in files for block in read_blocks(path, encoding)):
            n_tokens += len(tokens)
            yield tokens.tobytes()
        if not n_tokens:
            raise UsageError(f"{setting} holds no text: {', '.join(map(str, files)) or 'no file'}. Give a text file.")
        if n_tokens < n_needed:
            raise UsageError(f"The text has {n_tokens:,} tokens, and length is {n_needed:,}. Give more text.")
        yield bytes(n_padding * codec.dtype.itemsize)

    return spooled(pieces()).view(codec.dtype)
