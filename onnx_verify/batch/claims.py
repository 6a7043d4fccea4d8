"""The claims in a batch's folder, whichever tool wrote it, each with the files that it is about."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx_verify.batch.audit import Finding, audit
from onnx_verify.batch.instances import Instance, Key, read_instances, stored, witness_files
from onnx_verify.batch.results import Row, read_rows, recorded_instances
from onnx_verify.errors import InputError
from onnx_verify.options import Options


@dataclass(frozen=True)
class Claim:
    """A row that says `sat` or `unsat`. `instance` is None if the given list does not have it."""

    row: Row
    instance: Instance | None
    witness: Path

    def check(self, options: Options) -> Finding:
        if self.instance is None:
            return Finding("unchecked", "it matches no single instance of the list")
        witness = self.witness if self.row.result == "sat" else None
        try:
            return audit(*self.instance.files(), witness, options)
        except InputError as error:
            return Finding("unchecked", str(error))


def read_claims(results: Path, instances: Path | None = None) -> list[Claim]:
    """`results` is a `results.csv` or its folder.

    The models and properties are where the list `instances` says. Without one, they are where a
    batch of ours found them, or else where the rows say, from the folder of the results.
    """
    table = results / "results.csv" if results.is_dir() else results
    rows, folder = read_rows(table), table.parent
    if instances is None:
        recorded = {each.key(): each for each in recorded_instances(folder)}
        found: Sequence[Instance | None] = [
            recorded.get(row.key(), Instance(row.category, row.model, row.property, 1, folder))
            for row in rows
        ]
    else:
        found = _listed(rows, read_instances(instances))
        if rows and not any(found):
            raise InputError(f"{table} names none of the instances in {instances}")
    witnesses = witness_files(row.key() for row in rows)
    claims = []
    for row, instance in zip(rows, found, strict=True):
        if row.result in ("sat", "unsat"):
            # The competition keeps one folder for each category, with both kinds of file in it.
            own = witnesses[row.key()]
            places = [stored(folder / own), stored(folder / own.name)]
            claims.append(Claim(row, instance, next(filter(Path.exists, places), places[0])))
    return claims


def _listed(rows: Sequence[Row], instances: Sequence[Instance]) -> list[Instance | None]:
    """The competition's harness writes the listed paths with its own folders in front."""
    by_name: dict[str, dict[Key, Instance]] = defaultdict(dict)
    for instance in instances:
        by_name[instance.key().witness_name()][instance.key()] = instance
    one_category = len({row.category for row in rows}) == 1

    def find(row: Row) -> Instance | None:
        key = row.key()
        named = by_name[key.witness_name()]
        same_files = [listed for listed in named if all(map(_ends_in, key[1:], listed[1:]))]
        fitting = [listed for listed in same_files if listed.category == key.category]
        fitting = [key] if key in named else fitting or (same_files if one_category else [])
        return named[fitting[0]] if len(fitting) == 1 else None

    return [*map(find, rows)]


def _ends_in(path: str, tail: str) -> bool:
    return f"/{path}".endswith(f"/{tail.lstrip('/')}")
