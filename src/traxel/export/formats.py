"""The formats by name, and the file that each is written to."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from traxel.errors import TraxelError, UsageError, summarize
from traxel.export import onnx, safetensors, savedmodel, stablehlo
from traxel.export.exportable import NamedWeights
from traxel.output_files import replacing
from traxel.settings import checks


class Format(NamedTuple):
    """The first of `suffixes` is the usual one. A format that is a folder lists its `folder_entries`."""

    write: Callable[[Any, Path], None]
    suffixes: tuple[str, ...]
    folder_entries: tuple[str, ...] | None = None


FORMATS = {
    "savedmodel": Format(savedmodel.write, (".savedmodel",), savedmodel.ENTRIES),
    "onnx": Format(onnx.write, (".onnx",)),
    "stablehlo": Format(stablehlo.write, (".stablehlo", ".mlir")),
    "safetensors": Format(safetensors.write, (".safetensors",)),
}


def choose_format(to: str | os.PathLike[str] | None, name: str | None) -> str:
    """The file's suffix may stand in for the format's name, but not contradict it."""
    suffix = "" if to is None else checks.local_path("to", to).suffix.lower()
    implied = next((known for known, entry in FORMATS.items() if suffix in entry.suffixes), None)
    if name is None and implied is None:
        raise UsageError(f"Name a format: {', '.join(FORMATS)}.")
    chosen = checks.one_of(FORMATS)("format", implied if name is None else name)
    if implied not in (None, chosen):
        raise UsageError(f"The format is {chosen}, but {to} is named like {implied}. Change one of them.")
    return chosen


def write(exportable: NamedWeights, to: str | os.PathLike[str], name: str, overwrite: bool) -> None:
    """Every format but safetensors takes an `Exportable`."""
    if str(to).endswith("/") and FORMATS[name].folder_entries is None:
        raise UsageError(f"{name} is one file, and {to} names a folder. Add a file's name.")
    with replacing(checks.local_path("to", to), FORMATS[name].folder_entries, overwrite=overwrite) as path:
        try:
            FORMATS[name].write(exportable, path)
        except (TraxelError, OSError):
            raise
        except (AttributeError, ImportError) as error:
            # JAX has traced the network already, so it is one library that misses a name in another.
            raise UsageError(
                f"The libraries that write {name} do not work with JAX {jax.__version__} ({summarize(error)}). "
                "Install Traxel again with the format's extra, so that pip chooses versions that fit."
            ) from error
        except Exception as error:
            others = " or ".join(other for other in FORMATS if other != name)
            raise UsageError(f"This network has no {name} form ({summarize(error)}). Try {others}.") from error
