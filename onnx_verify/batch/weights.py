"""The files of weights that belong to a model."""

from pathlib import Path

from onnx_verify.errors import InputError


def external_weights(model: Path) -> list[str]:
    """Those in the model's folder, by their paths from it. Loading the model refuses any others."""
    from onnx_verify.graph.files import read_proto

    try:
        tensors = read_proto(model).graph.initializer
        names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
        folder = model.parent.resolve()
        return sorted(
            name
            for name in names
            if not Path(name).is_absolute() and ".." not in Path(name).parts
            if (folder / name).resolve().is_relative_to(folder)
        )
    except (InputError, OSError, TypeError, ValueError):
        return []  # The instance's own process says what is wrong with the model.
