"""What the table says of each elementwise function is what enclosures rely on."""

import numpy as np
import pytest

from onnx_verify.ir import functions

FUNCTIONS = [
    *(value for value in vars(functions).values() if isinstance(value, functions.Function)),
    *map(functions.elu, (1.0, 1.7, 0.3, -0.5)),
    *(make(1.5) for make in (functions.root_share, functions.root_ramp)),
    *map(functions.power, (3.0, 4.0, -2.0, -3.0, -0.5, 0.25, 1.5, 2.5)),
]
STEP = 1e-3


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
@np.errstate(divide="ignore")
def test_derivative_curvature_and_bends(function):
    low = np.arange(-12, 12, STEP) + STEP / 3
    high = low + STEP
    around = low - 20 * STEP, high + 20 * STEP
    usable = function.defined(*around) & np.equal(*np.searchsorted(function.kinks, around))
    low, high = low[usable], high[usable]
    slope = (function.value(high) - function.value(low)) / STEP
    np.testing.assert_allclose(function.derivative(low / 2 + high / 2), slope, 3e-3, 1e-6)
    second = (function.derivative(high) - function.derivative(low)) / STEP
    assert (np.abs(second) <= function.curvature(low, high) * (1 + 1e-9) + 1e-9).all()

    cuts = [*function.kinks, *function.bends, *[0.0] * (not function.defined(*np.zeros(2)))]
    cuts = np.sort([cut + n * function.period for cut in cuts for n in range(-3, 4)])
    piece = np.searchsorted(cuts, low)
    for number in np.unique(piece):
        inside = second[(piece == number) & (np.searchsorted(cuts, high) == number)]
        assert (inside >= -1e-9).all() or (inside <= 1e-9).all()


def test_gelu_keeps_its_relative_accuracy_in_the_tail():
    assert functions.GELU.value(np.array(-10.0)) == pytest.approx(-7.619853e-23, rel=1e-6, abs=0)
