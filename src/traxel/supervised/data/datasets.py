"""Stock datasets. None is downloaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from traxel.errors import UsageError, install_hint
from traxel.settings import checks
from traxel.settings.checks import PathLike, local_path
from traxel.settings.documentation import documented
from traxel.supervised.data.files.arrays import read_idx
from traxel.supervised.data.pipeline import Inputs, Pipeline
from traxel.supervised.data.text.codecs import Codec
from traxel.supervised.data.text.parallel import TextPairs

_HELD_OUT_EVERY = 5
_LONGEST_STRING = 1000
_N_STRINGS = 50_000
_N_HELD_OUT_STRINGS = 1000


@documented(Inputs)
def digits(batch_size: int = 64) -> Inputs:
    """The 1,797 handwritten digits that scikit-learn ships, with every fifth one held out.

    The images are 8x8, with pixels from 0 to 16 just as `load_digits().images` has them, so a trained
    model takes those unscaled. The data is by E. Alpaydin and C. Kaynak, from the UCI repository.
    """
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise UsageError(f"The digits come with scikit-learn. {install_hint('examples')}") from error
    data = load_digits()
    is_held_out = np.arange(len(data.target)) % _HELD_OUT_EVERY == 0
    return Inputs(
        train_data=(data.images[~is_held_out], data.target[~is_held_out]),
        eval_data=(data.images[is_held_out], data.target[is_held_out]),
        batch_size=batch_size,
    )


@documented(Inputs, Pipeline)
def fashion_mnist(
    data_dir: PathLike = "/usr/share/datasets/fashion-mnist",
    batch_size: int = 128,
    augment: Callable[..., Any] | None = None,
) -> Inputs:
    """Zalando Research's 60,000 training and 10,000 test images (MIT licence), as 28x28 floats from 0 to 1.

    Args:
      data_dir: The folder of its four files; MNIST's work too. The default is that of Debian's `dataset-fashion-mnist`.
    """
    folder = local_path("data_dir", data_dir)
    train, test = (
        (_read_part(folder, f"{split}-images", 3) / np.float32(255), _read_part(folder, f"{split}-labels", 1))
        for split in ("train", "t10k")
    )
    return Inputs(train if augment is None else Pipeline(train, augment=augment), test, batch_size)


@documented(Inputs)
def reversed_strings(max_length: int = 20, batch_size: int = 64) -> Inputs:
    """Random strings of the letters a to z, each paired with its reverse, as `paired_text_files` would read them.

    Of 50,000 strings, with each length equally likely, 1,000 are held out and are nowhere among the others.

    Args:
      max_length: The most letters in a string, from 4 to 1,000.
    """
    if (max_length := checks.whole_number(4)("max_length", max_length)) > _LONGEST_STRING:
        raise UsageError(f"max_length is {max_length:,}, and the limit is {_LONGEST_STRING:,}. Lower it.")
    random = np.random.RandomState(0)  # NumPy promises to keep this generator's stream.
    letters = random.randint(ord("a"), ord("z") + 1, (_N_STRINGS, max_length), np.uint8)
    lengths = random.randint(1, max_length + 1, _N_STRINGS)
    strings = [row[:length].tobytes().decode() for row, length in zip(letters, lengths, strict=True)]
    held_out = dict.fromkeys(list(dict.fromkeys(strings))[-_N_HELD_OUT_STRINGS:])
    training, evaluation = (
        TextPairs(name, ((text, text[::-1]) for text in texts), Codec(None, 2), max_length + 1).pipeline()
        for name, texts in [("training", [text for text in strings if text not in held_out]), ("evaluation", held_out)]
    )
    return Inputs(training, evaluation, batch_size)


def _read_part(folder: Path, part: str, n_axes: int) -> Any:
    names = [f"{part}{joint}idx{n_axes}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return read_idx(folder / name)
    raise UsageError(
        f"There is no {names[0]} in {folder}, gzipped or not. Install Debian's dataset-fashion-mnist, "
        "or name the folder with the four IDX files as fashion_mnist.data_dir."
    )
