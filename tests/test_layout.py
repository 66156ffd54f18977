"""The shape of the source, as far as ruff and import-linter cannot hold it."""

import collections

from tests.support.runs import REPOSITORY


def test_no_folder_has_more_than_15_files():
    counts = collections.Counter(
        path.parent for path in REPOSITORY.glob("src/traxel/**/*.py*") if path.suffix != ".pyc"
    )
    assert len(counts) > 20
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}
