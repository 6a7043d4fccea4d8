"""The JSON form of what commands print."""

import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

JSON_VERSION = 1


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        finite = np.isfinite(value).all()
        return value.tolist() if finite else _plain(value.tolist())
    if is_dataclass(value):
        kept = (entry.name for entry in fields(value) if entry.metadata.get("json", True))
        return {name: _plain(getattr(value, name)) for name in kept}
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """Something that a command can print as one JSON object."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Arrays become nested lists, and infinities None."""
        return {"version": JSON_VERSION, **_plain(self)}
