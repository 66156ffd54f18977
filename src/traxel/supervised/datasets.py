"""Real data that needs no download."""

import numpy as np

from traxel.errors import UsageError, install_hint
from traxel.supervised.inputs import Inputs

_HELD_OUT_EVERY = 5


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
