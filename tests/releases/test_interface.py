"""The release's names, signatures, flags, gin names and configs are still there. Additions pass."""

import argparse
import hashlib
import tomllib
import types

import gin
import optax
import pytest

import traxel
from tests.releases.interface import (
    flag_breaks,
    inheritance_breaks,
    parse_signature,
    python_breaks,
)
from tests.releases.promises import RELEASE, assert_kept, entries_under, fields_of, frozen, listed_breaks
from tests.support.runs import REPOSITORY, files_of
from traxel.cli import registry, shipped
from traxel.cli.flags import make_parser

NOT_FOR_GIN = {"output_dir", "monitor", "loop"}


@pytest.mark.parametrize(
    ("folder", "digest"),
    [(RELEASE, "79e463aebd3a5b53"), (REPOSITORY / "tests" / "trainer" / "formats" / "1", "66cfbc3bc9225152")],
    ids=["interface", "runs"],
)
def test_what_was_frozen_has_not_been_edited(folder, digest):
    """A rename across the repository must not reach these. If this fails, restore the files, and keep the digest."""
    files = sorted((name, data) for name, data in files_of(folder).items() if not name.endswith(".DS_Store"))
    assert hashlib.sha256(repr(files).encode()).hexdigest()[:16] == digest


@pytest.mark.smoke
def test_python_names_and_signatures():
    lines = frozen("python")
    assert_kept(dict([*python_breaks(traxel, lines), *inheritance_breaks(traxel, frozen("bases"), lines)]))


def test_commands_and_flags():
    assert_kept(dict(flag_breaks(make_parser(), frozen("flags"))))


def gin_breaks(short_name, full_name, parameters):
    try:
        gin.get_configurable(short_name)
        gin.get_configurable(full_name)
    except (KeyError, ValueError):
        yield f"@{short_name}", "is unknown to gin, or ambiguous"
        return
    for name in parameters:
        try:
            gin.bind_parameter(f"{short_name}.{name}", None)
        except ValueError:
            yield f"@{short_name}({name})", "cannot be bound"


def test_gin_names(request):
    request.addfinalizer(gin.clear_config)
    registry.register_all()
    signatures, breaks = dict(map(parse_signature, frozen("python"))), {}
    in_python = dict(python_breaks(traxel, frozen("python")))  # One entry in the changelog serves for both.
    for full_name in frozen("gin"):
        package, _, name = full_name.partition(".")
        if package == "optax" and name in optax.__all__:  # Which of these exist is up to Optax.
            breaks.update(gin_breaks(full_name, full_name, []))
        elif package == "traxel" and name not in in_python:
            kept = [each.name for each in signatures[name] if f"{name}({each.name})" not in in_python]
            breaks.update(gin_breaks(name.rpartition(".")[2], full_name, {*kept} - NOT_FOR_GIN))
    assert_kept(breaks)


def test_shipped_configs():
    today = [f"{name}: {shipped.command_for(name)}" for name in shipped.names()]
    gone = (line.split(": ") for line in frozen("configs") if line not in today)
    assert_kept({f"{name}.gin": f"is not shipped for `traxel {command}`" for name, command in gone})


def test_extras():
    today = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert_kept({f"traxel[{name}]": "is gone" for name in frozen("extras") if name not in today})


def test_each_change_in_the_changelog_has_a_gain_and_an_upgrade_step():
    for entry in entries_under("Changed", (REPOSITORY / "CHANGELOG.md").read_text()):
        fields = fields_of(entry)
        assert fields.keys() - {"Breaks"} == {"Gain", "Upgrade"}, entry
        assert all(fields.values()), entry


CHANGELOG = """
## Unreleased

### Changed

- **Listed**, though not by naming `in_passing`.
  - Breaks: `f(a)`,
    `f(b=2)`
  - Gain: Speed.
  - Upgrade: Pass `b=1`.
- **No gain.**
  - Breaks: `f(c)`
  - Gain:
  - Upgrade: None is needed.
- **No upgrade step.**
  - Breaks: `f(d)`
  - Gain: Speed.

### Added

- Under the wrong heading.
  - Breaks: `f(e)`
  - Gain: Speed.
  - Upgrade: None is needed.

## 0.1.0

### Changed

- Before the release.
  - Breaks: `f(g)`
  - Gain: Speed.
  - Upgrade: None is needed.
"""


def test_only_a_whole_entry_since_the_release_excuses_a_break():
    assert listed_breaks(CHANGELOG) == {"f(a)", "f(b=2)"}
    with pytest.raises(AssertionError, match=r"`f\(a\)`: is gone"):
        assert_kept({"f(a)": "is gone"})


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, *, d=3, **more: 0, []),
        (lambda a, renamed=1, *, c=2: 0, ["f(b)"]),
        (lambda a, b=1, **c: 0, ["f(c)"]),
        (lambda a, added=0, b=1, *, c=2: 0, ["f(b)"]),
        (lambda a, *, b=1, c=2: 0, ["f(b)"]),
        (lambda a, /, b=1, *, c=2: 0, ["f(a)"]),
        (lambda a, b, *, c=2: 0, ["f(b)"]),
        (lambda a, b=1, *, c=None: 0, ["f(c=None)"]),
        (lambda a, b=1, *, c=2, d: 0, ["f(d)"]),
        (7, ["f"]),
    ],
)
def test_what_breaks_a_signature(today, breaks):
    assert [name for name, _ in python_breaks(types.SimpleNamespace(f=today), ["f(a, b=1, *, c=2)"])] == breaks


def test_a_name_that_is_no_longer_exported_and_an_override_break_too():
    class Base:
        def run(self, steps): ...

    class Child(Base):
        def run(self, n): ...

    package = types.ModuleType("package")
    vars(package).update(Base=Base, Child=Child, Hidden=Child, __all__=["Base", "Child"])
    assert dict(python_breaks(package, ["Base.run(steps)", "Hidden"])) == {"Hidden": "is gone"}
    breaks = dict(inheritance_breaks(package, ["Child: Base", "Base: ValueError"], ["Base.run(steps)"]))
    assert list(breaks) == ["Child.run(steps)", "Child.run(n)", "Base"]


@pytest.mark.parametrize(
    ("flags", "breaks"),
    [
        ({"--a": {"default": 1}, "--b": {}}, []),
        ({"--renamed": {"default": 1}}, ["traxel --a"]),
        ({"--a": {"default": 2}}, ["traxel --a=2"]),
        ({"--a": {"required": True}}, ["traxel --a"]),
        ({"--a": {"action": "store_true"}}, ["traxel --a"]),
        ({"--a": {"default": 1}, "--b": {"required": True}}, ["traxel --b"]),
    ],
)
def test_what_breaks_a_flag(flags, breaks):
    parser = argparse.ArgumentParser()
    for name, options in flags.items():
        parser.add_argument(name, **options)
    assert [name for name, _ in flag_breaks(parser, ["traxel: command", "traxel --a: one, default 1"])] == breaks
