"""A batch's folder: `results.csv`, the counterexamples, and `details.jsonl`."""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from onnx_verify.batch.answer import Answer, Word
from onnx_verify.batch.instances import Instance, Key, witness_files
from onnx_verify.batch.table import Line, read_table
from onnx_verify.errors import InputError

COLUMNS = ("category", "model", "property", "preparation", "result", "seconds")

# Beside our own words, those of earlier competitions and of their harness.
_WORDS: dict[str, Word] = {
    **dict.fromkeys(["sat", "violated", "falsified"], "sat"),
    **dict.fromkeys(["unsat", "holds", "verified"], "unsat"),
    **dict.fromkeys(["unknown", "open"], "unknown"),
    **dict.fromkeys(["timeout", "timed-out", "run_instance_timeout"], "timeout"),
    **dict.fromkeys(["error", "no_result_in_file", "prepare_instance_timeout"], "error"),
}


@dataclass(frozen=True)
class Row:
    """A line of `results.csv`, with what `details.jsonl` adds to it."""

    category: str
    model: str
    property: str
    result: Word
    seconds: float
    preparation: float = 0.0
    reason: str | None = None
    margin: float | None = None
    alarm: bool = False

    def key(self) -> Key:
        return Key.of(self.category, self.model, self.property)


def result_word(line: Line) -> Word:
    text = line.text("result").lower()
    if text.startswith(("error_", "prepare_instance_error")):
        return "error"
    if text not in _WORDS:
        raise InputError(f"{line.where}: {text!r} is not sat, unsat, unknown, timeout or error")
    return _WORDS[text]


def read_rows(path: Path) -> list[Row]:
    """The rows of a `results.csv`, whichever tool wrote it."""
    details = _read_details(path.with_name("details.jsonl"))
    rows = []
    for line in read_table(path, COLUMNS):
        names = line.text("category"), line.text("model"), line.text("property")
        result = result_word(line)
        preparation = line.seconds("preparation") if line.cells.get("preparation") else 0.0
        more = details.get((Key.of(*names), result), {})
        extras = more.get("reason"), more.get("margin"), more.get("alarm", False)
        rows.append(Row(*names, result, line.seconds("seconds"), preparation, *extras))
    return rows


def recorded_instances(folder: Path) -> list[Instance]:
    """The instances that a batch of ours ran, with the folders that their lists were in."""
    details = _read_details(folder / "details.jsonl").values()
    return [Instance(*(each[field.name] for field in fields(Instance))) for each in details]


def _read_details(path: Path) -> dict[tuple[Key, str], dict[str, Any]]:
    details = {}
    for number, text in enumerate(_whole_lines(path).splitlines(), 1):
        try:
            entry = json.loads(text)
            if entry["version"] != 1:
                raise InputError(f"{path} was written by a newer version of onnx-verify")
            key = Key.of(entry["category"], entry["model"], entry["property"])
            entry["timeout"], entry["folder"] = float(entry["timeout"]), Path(entry["folder"])
            details[key, entry["result"]] = entry
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path}, line {number} is damaged; delete that line") from None
    return details


def _whole_lines(path: Path) -> bytes:
    content = path.read_bytes() if path.exists() else b""
    return content[: content.rfind(b"\n") + 1]


class Record:
    """Writes each row as it comes. A row is written last, so a row that exists is complete."""

    def __init__(
        self, folder: Path, instances: Sequence[Instance], stamps: Mapping[Key, str]
    ) -> None:
        self._folder, self._instances, self._stamps = folder, instances, stamps
        self._witnesses = witness_files(instance.key() for instance in instances)
        self._results, self._details = folder / "results.csv", folder / "details.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        if self._results.exists() and not self._details.exists():
            read_rows(self._results)  # It is not ours, so it must not be mended if it is no batch.
        self._mend()
        self._rows = read_rows(self._results)
        self._drop_outdated()

    def _mend(self) -> None:
        """Drops a last line that an interruption cut short."""
        for path in (self._results, self._details):
            whole = _whole_lines(path)
            with path.open("a+b") as file:
                file.seek(len(whole))
                if re.search(rb"[a-z][,;\t][\d.]+\r?\Z", file.read()):
                    file.write(b"\n")  # A whole row, as an editor may leave it.
                else:
                    file.truncate(len(whole))

    def _drop_outdated(self) -> None:
        """A row is run again if its files or method changed, or if it lacked time and has more."""
        details = _read_details(self._details)
        limits = {instance.key(): instance.timeout for instance in self._instances}

        def is_outdated(row: Row) -> bool:
            key, then = row.key(), details.get((row.key(), row.result))
            if then is None or key not in self._stamps:
                return False
            has_more_time = row.result == "timeout" and limits[key] > then["timeout"]
            return has_more_time or then.get("stamp") != self._stamps[key]

        if outdated := {row.key() for row in self._rows if is_outdated(row)}:
            self._rows = [row for row in self._rows if row.key() not in outdated]
            self.put_in_order()
            for key in outdated:
                self._witness_file(key).unlink(missing_ok=True)

    def remaining(self) -> list[Instance]:
        done = Counter(row.key() for row in self._rows)
        left = []
        for instance in self._instances:
            done[instance.key()] -= 1
            if done[instance.key()] < 0:
                left.append(instance)
        return left

    def rows(self) -> list[Row]:
        """The rows of the listed instances, in the order of the list."""
        places = {instance.key(): place for place, instance in enumerate(self._instances)}
        return sorted(
            (row for row in self._rows if row.key() in places), key=lambda row: places[row.key()]
        )

    def _witness_file(self, key: Key) -> Path:
        return self._folder / self._witnesses[key]

    def add(self, instance: Instance, answer: Answer) -> Row:
        if answer.witness is not None:
            file = self._witness_file(instance.key())
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(gzip.compress(f"{answer.witness}\n".encode(), mtime=0))
        stamp = self._stamps.get(instance.key())
        details = {"version": 1, **asdict(instance), **asdict(answer), "stamp": stamp}
        del details["witness"]
        _append(self._details, json.dumps(details, default=str) + "\n")
        names = instance.category, instance.model, instance.property
        row = Row(
            *names, answer.result, answer.seconds, 0.0, answer.reason, answer.margin, answer.alarm
        )
        _append(self._results, _as_csv([row]))
        self._rows.append(row)
        return row

    def put_in_order(self) -> None:
        """The competition's scoring pairs rows by position. Rows of other lists stay, in front."""
        others = [row for row in self._rows if row.key() not in self._witnesses]
        draft = self._results.with_suffix(".part")
        draft.write_text(_as_csv([*others, *self.rows()]), encoding="utf-8", newline="")
        draft.replace(self._results)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(text)


def _as_csv(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    for row in rows:
        # With `./` a name stays the same path, and is neither a formula nor a comment.
        names = [
            f"./{name}" if name[0] in "=+-@#" else name
            for name in (row.category, row.model, row.property)
        ]
        times = f"{row.preparation:.3f}", f"{row.seconds:.3f}"
        csv.writer(text, lineterminator="\n").writerow([*names, times[0], row.result, times[1]])
    return text.getvalue()
