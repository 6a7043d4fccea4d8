"""Narrower ranges for the arguments of units, and so closer lines round them."""

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.branch.bounds import FixedLines, tuned_plane
from onnx_verify.branch.network import Affine, Layer, Network, Ranges
from onnx_verify.branch.tuning import Multipliers, Relaxation
from onnx_verify.branch.workers import Workers
from onnx_verify.options import Options

CACHE_ENTRIES = 60_000  # of one array, so that a few of them stay in a core's cache


def piece_size(network: Network) -> int:
    """How many columns to sweep at once: few enough for the cache, enough to keep BLAS busy."""
    widest = max([network.inputs, 1, *(len(layer.argument) for layer in network.layers)])
    return max(CACHE_ENTRIES // widest, min(64, 30 * CACHE_ENTRIES // widest), 2)


def unsettled(layer: Layer, low: Array, high: Array) -> Array:
    """Where the lines round a unit do not coincide."""
    return np.asarray((low < 0) & (high > 0) if layer.is_relu else low < high)


def narrow_batch(network: Network, ranges: Ranges, options: Options) -> None:
    """Narrows, in place and layer by layer, the unsettled units of a batch of branches."""
    lines, piece = FixedLines(network, ranges), piece_size(network) // 2
    for layer in network.layers:
        low, high = ranges.low[layer.span], ranges.high[layer.span]
        units, branches = np.nonzero(unsettled(layer, low, high))
        for start in range(0, len(units), piece):
            options.check_deadline()
            at = units[start : start + piece], branches[start : start + piece]
            new_low, new_high = lines.range_of(layer.argument, *at)
            low[at], high[at] = np.maximum(low[at], new_low), np.minimum(high[at], new_high)


def quick_range(
    network: Network, ranges: Ranges, vector: Affine, entries: Array, workers: Workers
) -> Array:
    """Lower and upper bounds, as two rows, on some entries of `vector`, from the usual lines."""
    lines = FixedLines(network, ranges)

    def bound(part: Array) -> Array:
        return np.array(lines.range_of(vector, part, np.zeros_like(part)))

    return np.hstack([np.zeros((2, 0)), *workers.map(bound, entries, piece_size(network) // 2)])


def tuned_range(
    relaxation: Relaxation,
    vector: Affine,
    entries: Array,
    steps: int,
    workers: Workers,
    assumed: tuple[Affine, Multipliers] | None = None,
) -> Array:
    """As `quick_range`, with slopes tuned for each bound.

    With `assumed`, the bounds need hold only where its margins are all at most zero. There, adding
    them with weights `gamma ≥ 0` lowers the objective, so a bound on the sum is one on the entry.
    Its multipliers, with a column of `gamma` for each entry of `vector`, are where tuning starts.
    """

    def bound(part: Array) -> Array:
        margins, start = None, Multipliers(usual, None, np.zeros((0, 2 * len(part))))
        if assumed is not None:
            margins, known = assumed
            start = Multipliers(known.alpha, None, np.tile(known.gamma[:, part], 2))
        tuned = relaxation.tune(vector.both_sides(part), margins, start, steps)
        plane = tuned_plane(relaxation, vector.both_sides(part), margins, tuned.multipliers)
        low, negated = plane.minimum(ranges.box_low, ranges.box_high).reshape(2, -1)
        return np.array([low, -negated])

    usual, ranges = relaxation.usual_alpha(), relaxation.ranges
    piece = piece_size(relaxation.network) // 2
    return np.hstack([np.zeros((2, 0)), *workers.map(bound, entries, piece)])
