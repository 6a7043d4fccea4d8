"""How far, and which way, one step of the attack moves in each kind of region."""

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.spec.regions import Ball, Searchable


def unit_rows(rows: Array) -> Array:
    """Each tensor of a batch scaled to length one. Zero and non-finite ones become zero."""
    flat = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        flat = flat / np.abs(flat).max(1, keepdims=True)  # or tiny squares would underflow
        flat /= np.sqrt(np.einsum("ij,ij->i", flat, flat))[:, None]
    flat[~np.isfinite(flat).all(1)] = 0
    return np.reshape(flat, rows.shape)


def descend(region: Searchable, points: Array, slopes: Array, length: float) -> Array:
    """The points after a step against `slopes`. A `length` of one is the region's radius."""
    low, high = region.bounds()
    if not isinstance(region, Ball):
        return region.project(points - length * (high / 2 - low / 2) * np.sign(slopes))
    # Entries that are pressed against the clip range must not use up the step.
    blocked = np.where(slopes > 0, points <= low, points >= high)
    direction = unit_rows(np.where(blocked, 0, slopes * region.scale))
    # Projecting cancels most of a step, and in an ℓ1 ball nearly all of it.
    stretch = 4 if region.norm == "1" else 2
    return region.project(points - stretch * length * region.scale * direction)
