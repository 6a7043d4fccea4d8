"""A branch with nothing left to split is a linear programme."""

import math

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.branch.bounds import tuned_plane
from onnx_verify.branch.network import INPUTS, Affine, Network, Ranges
from onnx_verify.branch.tuning import Multipliers, Relaxation
from onnx_verify.options import Options


def solve_leaf(
    network: Network, ranges: Ranges, margins: Affine, options: Options
) -> tuple[float, Array]:
    """A trusted bound for one branch whose units are all linear, and the point that attains it.

    HiGHS minimises the largest of the margins and of the amounts by which the units leave their
    ranges. That is always feasible, and positive exactly if the branch holds no violation. Its
    dual values serve as multipliers, so the solver itself is not trusted.
    """
    from scipy.optimize import linprog

    relaxation = Relaxation(network, ranges)
    alpha = relaxation.usual_alpha()

    # Each value is affine, so it is known from zero and the unit vectors.
    values = {INPUTS: np.eye(network.inputs, network.inputs + 1, 1)}
    arguments = np.empty((network.units, network.inputs + 1))
    for number, layer in enumerate(network.layers):
        arguments[layer.span] = layer.argument.evaluate(values)
        pair = relaxation.lines[number].at(alpha[layer.span])
        values[number] = pair.upper_slope * arguments[layer.span] + pair.upper_intercept
    rows = np.vstack([margins.evaluate(values), arguments - ranges.high, ranges.low - arguments])
    if not np.isfinite(rows).all():
        return -math.inf, np.zeros(network.inputs)
    solution = linprog(
        np.append(np.zeros(network.inputs), 1),
        np.hstack([rows[:, 1:] - rows[:, :1], -np.ones((len(rows), 1))]),
        -rows[:, 0],
        bounds=[*zip(ranges.box_low[:, 0], ranges.box_high[:, 0], strict=True), (None, None)],
        options={"time_limit": min(max(options.seconds_left(), 0.01), 1e6)},
    )
    if not solution.success:
        return -math.inf, np.zeros(network.inputs)
    duals = -solution.ineqlin.marginals[:, None]
    gamma, above, below = np.split(duals, [len(margins), len(margins) + network.units])
    plane = tuned_plane(relaxation, None, margins, Multipliers(alpha, above - below, gamma))
    value = float(plane.minimum(ranges.box_low, ranges.box_high)[0])
    # Below zero, a bound with less than full weight on the margins says nothing of their size.
    return value if value > 0 else -math.inf, solution.x[:-1]
