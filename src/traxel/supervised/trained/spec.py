"""What a supervised run's checkpoint holds, beside the weights, so that its model can be loaded."""

from collections.abc import Sequence
from typing import Any

import jax

from traxel.inference.lengths import Lengths
from traxel.inference.network_specs import NetworkSpec, spec_of
from traxel.models import TransformerDecoder
from traxel.models.model import Tree
from traxel.models.sequence.language_model import LanguageModel
from traxel.models.world.world_model import WorldModel
from traxel.supervised.data.examples.base import Examples
from traxel.supervised.metrics.per_example import stock_loss_to_plain


def model_spec(module: Any, example: Tree, sets: Sequence[Examples] = (), loss_fn: Any = None) -> NetworkSpec:
    """`sets` are those of training and evaluation, and the model was initialized on the first."""
    first, lengths = sets[0] if sets else None, _lengths_of(sets)
    codec = first and first.description.codec
    pairs = None
    if first and lengths and lengths.may_differ:
        pairs = {"buckets": list(lengths.buckets), "end_token": first.end_token}
    return {
        "kind": "model",
        "network": spec_of(module, example, lengths),
        "example": example,
        "columns": first and first.columns,
        "loss": stock_loss_to_plain(loss_fn),
        "takes_any_length": bool(lengths or isinstance(module, LanguageModel | TransformerDecoder | WorldModel)),
        "codec": codec and codec.to_plain(),
        "pairs": pairs,
    }


def _lengths_of(sets: Sequence[Examples]) -> Lengths | None:
    """A sequence is an input that is text, or is padded to buckets, or whose length differs from set to set."""
    structures: list[Any] = [jax.tree.structure(examples.first.inputs) for examples in sets]
    sets = [examples for examples, own in zip(sets, structures, strict=True) if own == structures[0]]
    shapes = zip(*([leaf.shape for leaf in jax.tree.leaves(each.first.inputs)] for each in sets), strict=True)
    is_sequence, reached = [], set()
    for index, of_leaf in enumerate(shapes):
        lengths = {shape[1] for shape in of_leaf if len(shape) > 1}
        is_marked = any(each.description.codec or any(each.is_sequence[index : index + 1]) for each in sets)
        is_sequence.append(is_marked or len(lengths) > 1)
        reached |= lengths if is_sequence[-1] else set()
    buckets = sorted(reached.union(*(examples.pipeline.bucket_boundaries for examples in sets)))
    return Lengths(buckets, is_sequence, sets[0].pipeline.teacher_forcing, max(reached)) if reached else None
