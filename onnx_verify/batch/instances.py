"""Lists of instances: one `instances.csv`, or a folder of benchmarks that each have one."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onnx_verify.batch.table import read_table, same_file_key
from onnx_verify.errors import InputError


class Key(NamedTuple):
    """What tells one instance from another, however its paths are spelled."""

    category: str
    model: str
    property: str

    @classmethod
    def of(cls, category: str, model: str, property: str) -> "Key":
        return cls(*map(same_file_key, (category, model, property)))

    def witness_name(self) -> str:
        """The competition's name for the counterexample, without its ending."""
        return f"{PurePosixPath(self.model).stem}_{PurePosixPath(self.property).stem}"


@dataclass(frozen=True)
class Instance:
    """A row of a list. `model` and `property` are as written, relative to `folder`."""

    category: str
    model: str
    property: str
    timeout: float
    folder: Path

    def key(self) -> Key:
        return Key.of(self.category, self.model, self.property)

    def files(self) -> tuple[Path, Path]:
        """Where the model and the property are stored."""
        model, query = (path.replace("\\", "/") for path in (self.model, self.property))
        return stored(self.folder / model), stored(self.folder / query)


def stored(path: Path) -> Path:
    """The listed file, or else the same file with or without `.gz` if that exists."""
    other = Path(str(path).removesuffix(".gz") if path.suffix == ".gz" else f"{path}.gz")
    return other if not os.path.exists(path) and os.path.exists(other) else path  # noqa: PTH110


def read_instances(path: Path) -> list[Instance]:
    if not path.is_dir():
        return _read_list(path, path.parent.resolve().name)
    lists = sorted(path.glob("instances.csv")) or sorted(path.glob("*instances.csv"))
    if lists:
        return [each for file in lists for each in _read_list(file, path.resolve().name)]
    folders = sorted({file.parent for file in path.rglob("*instances.csv")})
    if not folders:
        raise InputError(f"{path} holds no instances.csv, and neither do its folders")
    return [
        replace(instance, category=folder.relative_to(path).as_posix())
        for folder in folders
        for instance in read_instances(folder)
    ]


def witness_files(keys: Iterable[Key]) -> dict[Key, PurePosixPath]:
    """Where each counterexample lies in a batch folder.

    The competition's names leave out folders, so those that would clash get a suffix.
    """
    by_name: dict[tuple[str, str], set[Key]] = defaultdict(set)
    for key in keys:
        by_name[key.category, key.witness_name().lower()].add(key)
    files = {}
    for same in by_name.values():
        for key in same:
            digest = hashlib.sha256(repr(key[1:]).encode()).hexdigest()[:8]
            name = key.witness_name() + (f"_{digest}" if len(same) > 1 else "")
            files[key] = PurePosixPath(key.category, f"{name}.counterexample.gz")
    return files


def _read_list(path: Path, category: str) -> list[Instance]:
    instances = []
    for line in read_table(path, ("model", "property", "timeout")):
        model, query, timeout = line.text("model"), line.text("property"), line.seconds("timeout")
        if not timeout:
            raise InputError(f"{line.where}: the timeout must be more than 0 seconds")
        if ".vnnlib" in model and ".onnx" in query:
            raise InputError(f"{line.where}: the model must come before the property")
        instances.append(Instance(category or "root", model, query, timeout, path.parent.resolve()))
    if not instances:
        raise InputError(f"{path} lists no instances")
    return instances
