"""The text of a property or witness, and errors that point into it."""

import gzip
import zlib
from dataclasses import dataclass
from pathlib import Path

from onnx_verify.errors import InputError
from onnx_verify.options import Options

MAX_CHARACTERS = 2**29
NUMBER = r"[-+]?(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?+"
_CHUNK = 2**22


class Malformed(Exception):
    """What is wrong with one expression. The parser adds the file and the line."""


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    @classmethod
    def read(cls, path: Path, options: Options) -> "Source":
        opener = gzip.open if path.suffix == ".gz" else open
        chunks: list[str] = []
        try:
            # Only comments can hold anything but ASCII, so their encoding does not matter.
            with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
                while chunk := file.read(_CHUNK):
                    if "\0" in chunk:
                        raise InputError(f"{path} is not UTF-8 text")
                    if len(chunks) * _CHUNK >= MAX_CHARACTERS:
                        raise InputError(f"{path} holds more than {MAX_CHARACTERS >> 20} MiB")
                    options.check_deadline()
                    chunks.append(chunk)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {path}: {cause}") from None
        return cls(str(path), "".join(chunks))

    def error(self, position: int, problem: object) -> InputError:
        line = self.text.count("\n", 0, position) + 1
        return InputError(f"{self.name}, line {line}: {problem}")


def quoted(word: str) -> str:
    """A piece of the file, short and printable enough for a one-line message."""
    return repr(word if len(word) <= 40 else word[:40] + "...")
