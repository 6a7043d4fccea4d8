"""Reads the small tables of a competition: instance lists, results and expected answers."""

import csv
import io
import math
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from onnx_verify.errors import InputError
from onnx_verify.spec.files import read_text

_COLUMN_NAMES = {
    "category": ("category", "benchmark"),
    "model": ("onnx", "model", "network", "net"),
    "property": ("vnnlib", "property", "prop", "spec", "specification"),
    "timeout": ("timeout", "time", "limit"),
    "result": ("verdict", "result", "expected", "answer", "status"),
    "seconds": ("seconds", "best", "runtime"),
}


@dataclass(frozen=True)
class Line:
    """One row, with `where` naming its file and line for messages."""

    where: str
    cells: dict[str, str]
    separator: str

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise InputError(f"{self.where}: the {column} is missing")
        return self.cells[column]

    def seconds(self, column: str) -> float:
        text = self.text(column)
        # Semicolons come from places where a comma is the decimal mark and a point parts thousands.
        # Only measured times are likely to have three decimals.
        marks = "," if self.separator != ";" else ",." if column == "timeout" else ""
        if re.fullmatch(r"[1-9]\d?[,.]\d{3}", text) and text[-4] in marks:
            raise InputError(f"{self.where}: {text} is ambiguous; write it as in 1800 or 1.8")
        plain = text.replace(",", ".")
        if re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", plain) and float(plain) < math.inf:
            return float(plain)
        raise InputError(f"{self.where}: the {column} must be a number such as 300, not {text!r}")


def read_table(path: Path, *layouts: tuple[str, ...]) -> list[Line]:
    """The rows, keyed by a header if there is one, or by the layout of their width."""
    text = read_text(path)
    first_row = re.search(r"(?:^|[\r\n])[^#\s][^\r\n]*", text)
    separator = max(";\t,", key=(first_row[0] if first_row else text).count)
    rows = _rows(path, text, separator)
    header = _header(rows[0][1]) if rows else None
    if header is not None:
        del rows[0]
    lines = []
    for number, cells in rows:
        where = f"{path}, line {number}"
        named = header if header and {"model", "property"} <= set(header) else None
        columns = named or next((each for each in layouts if len(each) == len(cells)), None)
        if columns is None or len(cells) > len(columns):
            wanted = ", ".join(filter(None, columns or layouts[0]))
            raise InputError(f"{where}: expected the columns {wanted}, and found {len(cells)}")
        lines.append(Line(where, dict(zip(columns, cells, strict=False)), separator))
    return lines


def same_file_key(written: str) -> str:
    """Equal for the ways in which lists spell one path."""
    return posixpath.normpath(written.replace("\\", "/")).removesuffix(".gz")


def _rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith(("#", "sep=")):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    return rows


def _header(cells: list[str]) -> tuple[str, ...] | None:
    """A row is a header if it names no file and holds no number."""
    if len(cells) < 3 or any(re.search(r"\w\.(onnx|vnnlib)|^[-+.]?\d", cell) for cell in cells):
        return None
    columns: list[str] = []
    for cell in cells:
        word = "".join(re.findall("[a-z]+", cell.lower())[:1])
        matches = [column for column, names in _COLUMN_NAMES.items() if word in names]
        columns.append(matches[0] if matches and matches[0] not in columns else "")
    return tuple(columns)
