"""Metrics of what an encoder-decoder generates by itself, without teacher forcing."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from traxel.errors import UsageError, import_extra
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.supervised.metrics.per_example import MetricFn, bare

Outputs = Sequence[str] | Sequence[Sequence[int]]


def decoded_metric(score: Callable[..., float]) -> Callable[..., float]:
    """Makes a metric of an encoder-decoder's greedy outputs on the whole evaluation set. Use it as a decorator.

    Args:
      score: `score(outputs, references)` returns a number, from two lists of text; or of lists of tokens, without
        the end token, if the data is bare tokens. It is plain Python, and can still be called as it is.
    """
    checks.function("score", score)

    def metric(*arguments: Any, **options: Any) -> float:
        return score(*arguments, **options)

    del functools.update_wrapper(metric, score).__wrapped__  # `bare` would look through it.
    vars(metric).update(is_decoded=True, __signature__=inspect.signature(score))
    return metric


def is_decoded(metric: MetricFn) -> bool:
    return hasattr(bare(metric), "is_decoded")


@decoded_metric
def bleu(outputs: Outputs, references: Outputs, tokenize: str = "13a", lowercase: bool = False) -> float:
    """sacreBLEU's corpus BLEU, from 0 to 100. It needs the `sacrebleu` extra.

    Args:
      outputs (list[str] | list[list[int]]): What the model gave. Bare tokens count as words.
      references (list[str] | list[list[int]]): One right answer for each.
      tokenize: How sacreBLEU finds the words: '13a', 'intl', 'zh' for Chinese, 'char' or 'none'.
      lowercase: Whether to ignore case.
    """
    checks.one_of(["13a", "intl", "zh", "char", "none"])("tokenize", tokenize)  # The others download models.
    scorer = import_extra("sacrebleu", "sacrebleu", "bleu").BLEU(checks.flag("lowercase", lowercase), True, tokenize)
    return scorer.corpus_score(*_as_corpus(outputs, references)).score


@documented(bleu)
@decoded_metric
def chrf(outputs: Outputs, references: Outputs) -> float:
    """sacreBLEU's chrF, an F-score of character n-grams from 0 to 100. It suits short texts better than BLEU does."""
    return import_extra("sacrebleu", "sacrebleu", "chrf").CHRF().corpus_score(*_as_corpus(outputs, references)).score


def _as_corpus(outputs: Outputs, references: Outputs) -> tuple[list[str], list[list[str]]]:
    for side in (outputs, references):
        if isinstance(side, str) or any(isinstance(x, str) for each in side if not isinstance(each, str) for x in each):
            raise UsageError("The outputs and the references must each be a list, with one text for each example.")
    if len(outputs) != len(references) or not len(outputs):
        raise UsageError(f"There are {len(outputs)} outputs and {len(references)} references. Give one for each.")
    hypotheses, answers = (
        [each if isinstance(each, str) else " ".join(map(str, each)) for each in side] for side in (outputs, references)
    )
    return hypotheses, [answers]
