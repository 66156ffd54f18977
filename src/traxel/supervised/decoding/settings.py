"""What a user says about decoding."""

import dataclasses
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Natural, NonNegative, OptionalCount, OptionalNatural, Settings


def _check_token(name: str, value: Any) -> int | str:
    return value if isinstance(value, str) else checks.check_natural(name, value)


@dataclasses.dataclass(frozen=True)
class SampleSettings(Settings):
    """Decoding.

    Attributes:
      n_tokens: The most tokens to generate. None means 200 for a language model. An encoder-decoder then gets the
        length of its training sequences, and the stock one at least twice that of the source.
      temperature: Divides the logits. 0 is greedy. None means 1, but 0 for an encoder-decoder without `top_k`.
      top_k: Draws only among this many of the likeliest tokens.
      seed: The seed for sampling. Each prompt of a batch gets its own noise.
      n_beams: Beam search with this many beams, in place of sampling.
      length_penalty: Beam search divides a log-probability by the number of tokens to this power. 0 favours short
        outputs.
      end_token (int | str | None): Ends the output, and is left out of it: a token, or text that makes one. None means
        the token that ends an encoder-decoder's training targets; a language model has none.
      batch_size: How many prompts are decoded at once. It changes the speed and the memory, but not the result.
    """

    n_tokens: OptionalNatural = None
    temperature: Annotated[float | None, checks.optional(checks.number(0))] = None
    top_k: OptionalCount = None
    seed: Natural = 0
    n_beams: OptionalCount = None
    length_penalty: NonNegative = 1.0
    end_token: Annotated[Any, checks.optional(_check_token)] = None
    batch_size: Count = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k and self.temperature == 0:
            raise UsageError("top_k would be ignored, because temperature 0 always takes the likeliest. Leave one out.")
        for name in ("temperature", "top_k", "seed"):
            if self.n_beams and getattr(self, name):
                raise UsageError(
                    f"{name} would be ignored, because beam search draws nothing. Leave it or n_beams out."
                )
        if self.length_penalty != SampleSettings.length_penalty and not self.n_beams:
            raise UsageError("length_penalty would be ignored without beam search. Set n_beams too.")
