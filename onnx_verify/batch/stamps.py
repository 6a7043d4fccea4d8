"""Tells whether a recorded row still answers the question that its instance now asks."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnx_verify.batch.instances import Instance, Key
from onnx_verify.batch.weights import external_weights
from onnx_verify.options import Options


def stamps_of(instances: Iterable[Instance], options: Options) -> dict[Key, str]:
    """A digest of the files and the method, for each instance whose files can be read."""
    method = replace(options, timeout=1, threads=None, memory=None, deadline=None)
    digest, weights, stamps = cache(_digest), cache(external_weights), {}
    for instance in instances:
        model, query = instance.files()
        files = [*map(digest, [model, query, *(model.parent / name for name in weights(model))])]
        if all(files):
            stamps[instance.key()] = hashlib.sha256(repr((files, method)).encode()).hexdigest()[:16]
    return stamps


def _digest(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
