"""An install without `constraints.txt` gets what the tests have run on, for the libraries that break each other."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("name", ["jax", "flax", "jax2onnx"])
def test_the_bounds_end_with_the_newest_series_that_is_tested(name):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    required = map(Requirement, project["dependencies"] + project["optional-dependencies"]["onnx"])
    (bounds,) = (each.specifier for each in required if each.name == name)
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pins = [Version(line.partition(";")[0].partition("==")[2]) for line in lines if line.startswith(f"{name}==")]
    assert all(pin in bounds for pin in pins)
    assert f"{max(pins).major}.{max(pins).minor + 1}" not in bounds
