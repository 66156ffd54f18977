"""Opens whatever a user gives as labelled data."""

from typing import Any

from traxel.errors import UsageError
from traxel.supervised.data.array_examples import ArrayExamples
from traxel.supervised.data.examples import Examples
from traxel.supervised.data.pipeline import Pipeline
from traxel.supervised.data.single_examples import SingleExamples
from traxel.supervised.data.sources import Arrays, Stream, open_source


def open_examples(name: str, labeled_data: Any) -> Examples:
    pipeline = labeled_data if isinstance(labeled_data, Pipeline) else Pipeline(labeled_data)
    source = open_source(name, pipeline)
    examples = (
        ArrayExamples(name, pipeline, source) if isinstance(source, Arrays) else SingleExamples(name, pipeline, source)
    )
    is_pooled = pipeline.bucket_boundaries or (isinstance(source, Stream) and pipeline.shuffle)
    if pipeline.pool_size != Pipeline.pool_size and not is_pooled:
        raise UsageError(
            f"pool_size would be ignored, since {name} has no buckets and is no shuffled stream. Leave it out."
        )
    return examples
