"""Splitting the ranges of units: a ReLU at zero, a smooth function in the middle."""

import math
import os

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.branch.bounds import tuned_plane
from onnx_verify.branch.leaves import solve_leaf
from onnx_verify.branch.narrowing import piece_size
from onnx_verify.branch.network import Affine, Network, Ranges
from onnx_verify.branch.tree import Candidate, Expansion, Tree, field, record, revived
from onnx_verify.branch.tuning import Multipliers, Relaxation, Tuned
from onnx_verify.branch.workers import Workers

STEPS = int(os.environ.get("USTEPS", 16))
MODE = os.environ.get("MODE", "a")
NARROWEST = 1e-6  # of a smooth unit's range that is still split, relative to its ends
REACH = 0.5  # of an attack round a branch's minimum, in half-widths of the box


class UnitTree(Tree):
    def __init__(
        self,
        network: Network,
        ranges: Ranges,
        margins: Affine,
        bound: float,
        start: Multipliers,
        workers: Workers,
        memory: int,
    ) -> None:
        self._box = ranges.box_low, ranges.box_high
        self._is_relu = network.relu_mask[:, None]
        root = record(
            bound,
            low=ranges.low[:, 0],
            high=ranges.high[:, 0],
            alpha=start.alpha[:, 0],
            beta=np.zeros(network.units, np.float32),
            gamma=start.gamma[:, 0],
            sides=network.settled_sides(ranges)[:, 0],
        )
        super().__init__(network, margins, root, piece_size(network), workers, memory)

    def expand(self, branches: Array) -> Expansion:
        ranges = Ranges(*self._box, field(branches, "low"), field(branches, "high"))
        relaxation = Relaxation(self.network, ranges, field(branches, "sides"))
        gamma = revived(field(branches, "gamma"))
        start = Multipliers(field(branches, "alpha"), field(branches, "beta"), gamma)
        tuned = relaxation.tune(None, self.margins, start, STEPS)
        plane = tuned_plane(relaxation, None, self.margins, tuned.multipliers)
        bound = np.maximum(plane.minimum(*self._box), branches["bound"])

        low, high = ranges.low, ranges.high
        wide = high - low > NARROWEST * (np.abs(low) + np.abs(high))
        divisible = np.where(self._is_relu, (low < 0) & (high > 0), wide)
        points, stuck = tuned.points, math.inf
        for leaf in np.flatnonzero((bound <= 0) & ~divisible.any(0)):
            self.workers.options.check_deadline()
            value, points[:, leaf] = solve_leaf(
                self.network, ranges.columns(np.array([leaf])), self.margins, self.workers.options
            )
            if value <= 0:
                stuck = min(stuck, max(value, bound[leaf]))
        best, safety = self.least_safe(points)
        candidate = Candidate(safety, points[:, best], REACH)

        kept = np.flatnonzero((bound <= 0) & divisible.any(0))
        if not len(kept):
            return Expansion(branches[:0], candidate, stuck)
        branches["bound"], branches["depth"] = bound, branches["depth"] + 1
        for name, value in vars(tuned.multipliers).items():
            branches[name] = value.T
        score = np.nan_to_num(self._score(relaxation, tuned))
        units = np.where(divisible, score, -1).argmax(0)[kept]
        cuts = np.where(self._is_relu[units, 0], 0, (low[units, kept] + high[units, kept]) / 2)
        children = branches.take(np.tile(kept, 2))
        lower, upper = (np.arange(len(kept)), units), (len(kept) + np.arange(len(kept)), units)
        children["high"][lower], children["sides"][lower] = cuts, 1
        children["low"][upper], children["sides"][upper] = cuts, -1
        return Expansion(children, candidate, stuck)

    def _score(self, relaxation: Relaxation, tuned: Tuned) -> Array:
        """What each unit's lines cost the bound."""
        score = np.empty_like(tuned.coefficients)
        for layer, lines in zip(self.network.layers, relaxation.lines, strict=True):
            a, z = tuned.coefficients[layer.span], tuned.arguments[layer.span]
            r = relaxation.ranges
            z = np.clip(z, r.low[layer.span], r.high[layer.span])
            pair = lines.at(tuned.multipliers.alpha[layer.span])
            f = layer.function.value(z)
            neg = np.minimum(a, 0)
            pos = a - neg
            at = neg * (f - pair.upper_slope * z - pair.upper_intercept) + pos * (
                f
                - pair.lower_slope * z
                - (0 if pair.lower_intercept is None else pair.lower_intercept)
            )
            at = np.maximum(at, 0)
            worst = (-neg + (0.02 if layer.is_relu else 1) * pos) * lines.gap
            score[layer.span] = {"a": at + 0.1 * worst, "b": worst, "c": at + worst}[MODE]
        return score
