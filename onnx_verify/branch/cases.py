"""A formula as a list of conjunctions, each of which gets its own search."""

from onnx_verify.arrays import Array
from onnx_verify.spec.conditions import Formula

MOST_PRODUCTS = 4096


def conjunctions(formula: Formula, refuted: Array) -> list[frozenset[int]]:
    """Sets of atoms such that every violation satisfies all of some set.

    Sets with a `refuted` atom are left out. So is a factor that would multiply the list past
    `MOST_PRODUCTS`, which only makes the sets easier to satisfy, and is therefore sound.
    """
    singles = [[] if refuted[atom] else [frozenset([atom])] for atom in formula.atoms]
    children = singles + [conjunctions(part, refuted) for part in formula.parts]
    if formula.kind == "any":
        return list(dict.fromkeys(atoms for child in children for atoms in child))
    common = frozenset[int]().union(*(child[0] for child in children if len(child) == 1))
    products = [common]
    for child in sorted((child for child in children if len(child) != 1), key=len):
        if len(products) == 1 or len(products) * len(child) <= MOST_PRODUCTS:
            products = list(dict.fromkeys(left | right for left in products for right in child))
    return products
