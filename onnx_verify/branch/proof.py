"""The work on one conjunction of margins, in steps, so that several can take turns."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnx_verify.branch.bounds import tuned_plane
from onnx_verify.branch.input_tree import InputTree
from onnx_verify.branch.narrowing import tuned_range, unsettled
from onnx_verify.branch.network import Affine, Network, Ranges
from onnx_verify.branch.tree import Candidate, Tree
from onnx_verify.branch.tuning import Multipliers, Relaxation
from onnx_verify.branch.unit_tree import UnitTree
from onnx_verify.branch.workers import Workers

ROOT_STEPS = 60
NARROWING_STEPS = int(os.environ.get("NSTEPS", 20))
WORTHWHILE = float(
    os.environ.get("WORTH", 0.15)
)  # the share of the gap that a round of narrowing must close to earn another
V = os.environ.get("V")


class Proof:
    """Shows that `margins` are never all at most zero, or runs into a point where they are.

    Attributes:
        bound: Holds for the largest margin at every violation. Positive once there can be none.
        closed: The share of the search that is done.
    """

    def __init__(self, margins: Affine, bound: float) -> None:
        self.margins, self.bound = margins, bound
        self.closed, self.branches = 0.0, 0

    def by_inputs(
        self, network: Network, ranges: Ranges, workers: Workers, memory: int
    ) -> Iterator[Candidate | None]:
        yield from self._grow(InputTree(network, ranges, self.margins, self.bound, workers, memory))

    def by_units(
        self, network: Network, ranges: Ranges, workers: Workers, memory: int
    ) -> Iterator[Candidate | None]:
        ranges = replace(ranges, low=ranges.low.copy(), high=ranges.high.copy())
        gamma = np.full((len(self.margins), 1), 1 / len(self.margins))
        best = Multipliers(Relaxation(network, ranges).usual_alpha(), None, gamma)
        best = self._tune_root(network, ranges, best, workers)
        while self.bound <= 0:
            before = self.bound
            if not os.environ.get("NONARROW"):
                yield from self._narrow(network, ranges, best, workers)
            if self.bound <= 0:
                best = self._tune_root(network, ranges, best, workers)
            if V:
                print(
                    f"{time.process_time():.1f} narrowed",
                    before,
                    self.bound,
                    ((ranges.low < 0) & (ranges.high > 0)).sum(),
                    (ranges.high - ranges.low).mean(),
                )
            if not self.bound > (1 - WORTHWHILE) * before:
                break
        if self.bound <= 0:
            tree = UnitTree(network, ranges, self.margins, self.bound, best, workers, memory)
            yield from self._grow(tree)

    def _tune_root(
        self, network: Network, ranges: Ranges, start: Multipliers, workers: Workers
    ) -> Multipliers:
        relaxation = Relaxation(network, ranges, network.settled_sides(ranges))
        best = relaxation.tune(None, self.margins, start, ROOT_STEPS).multipliers
        plane = tuned_plane(relaxation, None, self.margins, best)
        self.bound = max(self.bound, float(plane.minimum(ranges.box_low, ranges.box_high)[0]))
        return best

    def _narrow(
        self, network: Network, ranges: Ranges, best: Multipliers, workers: Workers
    ) -> Iterator[None]:
        """Narrows every range to what a violation allows.

        When the bound is nearly a proof, violations can only lie near the relaxed minimum. That
        narrows the ranges a lot, which raises the bound, which narrows them again.
        """
        for layer in network.layers:
            low, high = ranges.low[layer.span, 0], ranges.high[layer.span, 0]
            entries = np.flatnonzero(unsettled(layer, low, high))
            start = replace(
                best,
                gamma=best.gamma
                * (high - low)
                / (float(os.environ.get("G0", 8)) * max(-self.bound, 1e-9)),
            )
            relaxation = Relaxation(
                network, ranges, network.settled_sides(ranges) if os.environ.get("NB") else None
            )
            new_low, new_high = tuned_range(
                relaxation, layer.argument, entries, NARROWING_STEPS, workers, (self.margins, start)
            )
            low[entries] = np.maximum(low[entries], new_low)
            high[entries] = np.minimum(high[entries], new_high)
            if (low > high).any():
                self.bound = math.inf
                return
            yield

    def _grow(self, tree: Tree) -> Iterator[Candidate]:
        while len(tree.frontier):
            candidate = tree.step()
            self.bound = min(tree.frontier.lowest_bound(), tree.stuck)
            self.closed, self.branches = 1 - tree.frontier.open_share(), tree.branches
            yield candidate
