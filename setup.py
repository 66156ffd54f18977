"""Maps `configs/` into the wheel as `traxel.configs`. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages("src"), "traxel.configs"],
    package_dir={"traxel": "src/traxel", "traxel.configs": "configs"},
    package_data={"traxel": ["py.typed"], "traxel.settings": ["*.pyi"], "traxel.configs": ["*.gin"]},
)
