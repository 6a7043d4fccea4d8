"""The work on one conjunction of margins, in steps, so that several can take turns."""

import time
from collections.abc import Iterator

from onnx_verify.branch.input_tree import InputTree
from onnx_verify.branch.network import Affine, Network, Ranges
from onnx_verify.branch.tree import Candidate, Tree
from onnx_verify.branch.unit_tree import UnitTree
from onnx_verify.branch.workers import Workers

FEW_INPUTS = 6  # up to here only the box is split
MANY_INPUTS = 24  # past here only the units are, and in between the two searches race
LEADER_SHARE = 4  # times the other's time, for the search that has closed more


def tree_kinds(inputs: int) -> list[type[InputTree | UnitTree]]:
    if inputs <= FEW_INPUTS:
        return [InputTree]
    return [InputTree, UnitTree] if inputs <= MANY_INPUTS else [UnitTree]


class Proof:
    """Shows that `margins` are never all at most zero, or runs into a point where they are.

    Attributes:
        bound: Holds for the largest margin at every violation. Positive once there can be none.
        closed: The share of the search that is done.
    """

    def __init__(self, margins: Affine, bound: float) -> None:
        self.margins, self.bound = margins, bound
        self.closed, self.branches = 0.0, 0

    def steps(
        self, network: Network, ranges: Ranges, workers: Workers, memory: int
    ) -> Iterator[Candidate]:
        kinds = tree_kinds(network.inputs)
        spent: dict[Tree, float] = {
            kind(network, ranges, self.margins, self.bound, workers, memory // len(kinds)): 0.0
            for kind in kinds
        }
        while spent and self.bound <= 0:
            tree = min(spent, key=spent.__getitem__)
            start, branches = time.monotonic(), tree.branches
            candidate = tree.step()
            closed = 1 - tree.frontier.open_share()
            leads = closed >= self.closed and closed > 0
            spent[tree] += (time.monotonic() - start) / (LEADER_SHARE if leads else 1)
            self.bound = max(self.bound, min(tree.frontier.lowest_bound(), tree.stuck))
            self.closed = max(self.closed, closed)
            self.branches += tree.branches - branches
            if not len(tree.frontier):
                del spent[tree]
            yield candidate
