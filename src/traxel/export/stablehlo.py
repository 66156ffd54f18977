"""StableHLO with the weights inside: as `jax.export` serializes it, or as text."""

from pathlib import Path
from typing import Any

from traxel.export.exportable import Exportable
from traxel.export.tracing import any_batch, export_for_every_platform, with_symbolic_batch


def write(exportable: Exportable, path: Path) -> None:
    function = any_batch(exportable.function, exportable.weights, exportable.examples)

    def infer(*inputs: Any) -> Any:
        return function(exportable.weights, dict(zip(exportable.examples, inputs, strict=True)))

    exported = export_for_every_platform(infer, *with_symbolic_batch(list(exportable.examples.values())))
    if path.suffix.lower() == ".mlir":
        path.write_text(exported.mlir_module(), encoding="utf-8")
    else:
        path.write_bytes(exported.serialize())
