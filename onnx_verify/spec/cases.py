"""Data sets: JSON Lines or CSV of texts, or an array of images, with optional labels."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.errors import InputError
from onnx_verify.spec.files import format_of, parse_json, read_text
from onnx_verify.spec.tensors import read_arrays

_TEXT_KEYS = ("text", "sentence")
_FILE_KEYS = ("input", "image")
_PLAIN_SENTENCE = {"attention_mask": 1, "token_type_ids": 0}
_LABEL_ARRAYS = ("labels", "label", "y")


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One input of a data set. Of `input_ids`, `text` and `input`, the first one given is used.

    Attributes:
        input: A file, an array, or arrays by input name.
        label: The true class, by index or name.
        positions: The tokens to perturb.
        synonym_ids: For each token of `input_ids`, the ids that may replace it.
    """

    id: int | str | None = None
    input_ids: tuple[int, ...] | None = None
    text: str | None = None
    input: Path | Array | Mapping[str, Array] | None = None
    label: int | str | None = None
    positions: tuple[int, ...] | None = None
    synonym_ids: tuple[tuple[int, ...], ...] | None = None


def read_cases(path: Path) -> list[Case]:
    """The cases of a `.jsonl`, `.csv`, `.tsv`, `.npy` or `.npz` file; `.gz` too."""
    kind = format_of(path)
    if kind in (".npy", ".npz"):
        cases = _array_cases(path)
    elif kind in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        rows = _table_rows(path) if kind in (".csv", ".tsv") else _json_rows(path)
        cases = [_case(row, index, where, path.parent) for index, (where, row) in enumerate(rows)]
    else:
        raise InputError(f"{path} must end in .jsonl, .csv, .tsv, .npy or .npz")
    if not cases:
        raise InputError(f"{path} holds no cases")
    return cases


def _json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if line.strip():
            where = f"{path}, line {number}"
            row = parse_json(line, where)
            if not isinstance(row, dict):
                raise InputError(f"{where} must be one JSON object")
            yield where, row


def _table_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = read_text(path)
    header = text.lstrip().partition("\n")[0]
    separator = max(",;\t", key=header.count)
    unquoted = format_of(path) == ".tsv" and '"' not in header
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
    )
    try:
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    columns = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    if rows and not {*_TEXT_KEYS, *_FILE_KEYS} & set(columns):
        raise InputError(f"the first row of {path} must name the columns, one of them 'text'")
    for number, cells in rows[1:]:
        where = f"{path}, line {number}"
        if len(cells) < len([*filter(None, columns)]) or "".join(cells[len(columns) :]).strip():
            raise InputError(f"{where} has {len(cells)} cells for {len(columns)} columns")
        if [cell.strip().lower() for cell in cells] == columns:
            raise InputError(f"{where} repeats the header")
        row = {key: _typed(key, cell.strip()) for key, cell in zip(columns, cells, strict=False)}
        yield where, {key: value for key, value in row.items() if value != ""}


def _typed(column: str, cell: str) -> Any:
    if column in ("position", "positions", "input_ids", *_PLAIN_SENTENCE) and cell:
        return [_typed("id", part) for part in cell.strip("[]").replace(",", " ").split()]
    whole = re.fullmatch(r"(\d{1,18})(?:\.0*)?(?:[eE]\+?0+)?", cell, re.ASCII)
    return int(whole[1]) if whole and column in ("id", "label") else cell


def _case(row: dict[str, Any], index: int, where: str, folder: Path) -> Case:
    def first(keys: tuple[str, ...], *kinds: type) -> Any:
        key = next((key for key in keys if row.get(key) is not None), None)
        value = row[key] if key else None
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        if value is not None and not isinstance(value, kinds):
            raise InputError(f"{where}: {key} cannot be {repr(value)[:40]}")
        return value

    def indices(key: str, values: Any) -> tuple[int, ...]:
        values = values if isinstance(values, list) else [values]
        if not all(type(value) is int and 0 <= value < 1 << 31 for value in values):
            raise InputError(f"{where}: {key} must be whole numbers from 0")
        return tuple(values)

    ids, text = first(("input_ids",), list), first(_TEXT_KEYS, str)
    given = first(_FILE_KEYS, str, list)
    given = folder / given if isinstance(given, str) else given and _array(given, where)
    beside = {key: _array(row[key], where) for key in _PLAIN_SENTENCE if row.get(key) is not None}
    if ids and any((array != _PLAIN_SENTENCE[key]).any() for key, array in beside.items()):
        # Padding or a second segment cannot be made again from the ids alone.
        given, ids, text = beside | {"input_ids": _array(ids, where)}, None, None
    if not ids and text is None and not isinstance(given, Path | np.ndarray | dict):
        raise InputError(f"{where} has no text, input_ids or input")
    positions, lists = first(("positions", "position"), list, int), first(("synonym_ids",), list)
    if lists is not None and len(lists) != len(ids or ()):
        raise InputError(f"{where}: synonym_ids must have one list for each unpadded token id")
    name = first(("id",), int, str)
    return Case(
        id=index if name is None else name,
        input_ids=indices("input_ids", ids) if ids else None,
        text=text,
        input=given,
        label=first(("label",), int, str),
        positions=None if positions is None else indices("positions", positions),
        synonym_ids=None if lists is None else tuple(indices("synonym_ids", i) for i in lists),
    )


def _array(values: Any, where: str) -> Array:
    try:
        return np.array(values, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"{where}: {str(values)[:40]} is not an array of numbers") from None


def _array_cases(path: Path) -> list[Case]:
    arrays = read_arrays(path)
    arrays = arrays if isinstance(arrays, dict) else {"inputs": arrays}
    labels = next((arrays.pop(key) for key in _LABEL_ARRAYS if key in arrays), None)
    if not arrays or any(array.ndim == 0 for array in arrays.values()):
        raise InputError(f"{path} must hold arrays with one row for each case")
    counts = {
        len(array) for array in (*arrays.values(), labels) if array is not None and array.ndim
    }
    if len(counts) > 1:
        raise InputError(f"the arrays of {path} differ in length: {sorted(counts)}")
    (count,) = counts
    if labels is not None:
        if labels.size != count or labels.dtype.kind not in "biufU":
            raise InputError(f"the labels of {path} must be one class for each case")
        if labels.dtype.kind != "U":
            if not (np.isfinite(labels) & (labels == labels.round())).all():
                raise InputError(f"the labels of {path} must be whole numbers")
            labels = labels.astype(np.int64)
    return [
        Case(
            id=index,
            input={name: array[index] for name, array in arrays.items()},
            label=None if labels is None else labels.flat[index].item(),
        )
        for index in range(count)
    ]
