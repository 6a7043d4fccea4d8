"""A model as users name it: a file, a Hugging Face export folder or `zoo:NAME`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx_verify.errors import InputError
from onnx_verify.graph import Model, load_model
from onnx_verify.spec.files import read_json_object
from onnx_verify.spec.text import Tokenizer

StrPath = str | os.PathLike[str]
_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model that is read once and serves any number of queries. `load` makes one."""

    model: Model = field(repr=False)
    name: str
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    class_names: Mapping[str, str] = field(default_factory=dict, repr=False)
    picture_mean: tuple[float, ...] | None = field(default=None, repr=False)
    picture_std: tuple[float, ...] | None = field(default=None, repr=False)

    def needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            beside = self.model.path.with_name("tokenizer.json")
            hint = f", such as {beside}" if beside.is_file() else ""
            raise InputError(f"words need the model's tokenizer; give --tokenizer FILE{hint}")
        return self.tokenizer


def load(model: StrPath | Classifier, tokenizer: StrPath | None = None) -> Classifier:
    """Reads an ONNX file, a Hugging Face export folder or `zoo:NAME`.

    A folder brings its own tokenizer, class names and picture normalisation.

    Args:
        tokenizer: A `tokenizer.json`, to be used in place of the folder's.
    """
    if not isinstance(model, Classifier):
        name = os.fspath(model)
        path = _in_zoo(name.removeprefix("zoo:")) if name.startswith("zoo:") else Path(name)
        if os.path.isdir(path):  # noqa: PTH112 - `Path.is_dir` raises for an overlong name
            return _from_folder(path, name, tokenizer)
        model = Classifier(load_model(path), name)
    return model if tokenizer is None else replace(model, tokenizer=Tokenizer(Path(tokenizer)))


def _in_zoo(name: str) -> Path:
    zoo = _PACKAGE / "zoo" if (_PACKAGE / "zoo").is_dir() else _PACKAGE.parent / "zoo"  # a checkout
    folders = {file.parent.name: file.parent for file in zoo.glob("*/*.onnx")}
    if name not in folders:
        raise InputError(f"the zoo has no model {name!r}; it has {', '.join(sorted(folders))}")
    return folders[name]


def _model_file(folder: Path) -> Path:
    files = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    usual = [file for file in files if file.name == "model.onnx"]
    if usual or len(files) == 1:
        return (usual or files)[0]
    if not files:
        raise InputError(f"the folder {folder} holds no .onnx file; export the model first")
    raise InputError(f"the folder {folder} holds {len(files)} models; name one, such as {files[0]}")


def _from_folder(folder: Path, name: str, tokenizer: StrPath | None) -> Classifier:
    def settings(file: str) -> dict[str, Any]:
        return read_json_object(folder / file) if (folder / file).is_file() else {}

    model = load_model(_model_file(folder))
    config, pictures = settings("config.json"), settings("preprocessor_config.json")
    own = folder / "tokenizer.json"
    path = Path(tokenizer) if tokenizer is not None else own if own.is_file() else None
    longest = config.get("max_position_embeddings")
    names = config.get("id2label")
    normalises = pictures.get("do_normalize", True)
    return Classifier(
        model,
        name,
        Tokenizer(path, longest if isinstance(longest, int) else None) if path else None,
        {key: str(value) for key, value in names.items()} if isinstance(names, dict) else {},
        _numbers(pictures, "image_mean", folder) if normalises else None,
        _numbers(pictures, "image_std", folder) if normalises else None,
    )


def _numbers(settings: Mapping[str, Any], key: str, folder: Path) -> tuple[float, ...] | None:
    if (values := settings.get(key)) is None:
        return None
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(value, int | float) for value in values):
        raise InputError(f"{key} in {folder / 'preprocessor_config.json'} must be numbers")
    return tuple(values)
