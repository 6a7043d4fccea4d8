import numpy as np
import pytest
from ir_builders import FUNCTIONS, single

from onnx_verify import ir

random = np.random.default_rng(0)
LINEAR = [
    (ir.Dense(random.normal(size=(3, 5))), (2, 3)),
    (ir.Dense(random.normal(size=(2, 3, 5))), (2, 4, 3)),
    (ir.Scale(random.normal(size=3)), (2, 3)),
    (ir.Sum(), (2, 3)),
    (ir.Centre(), (2, 3)),
    (ir.Centre(), (2, 1)),
    (ir.Rearrange(np.array([[0, 5, -1], [5, 5, 2]])), (2, 3)),
    (ir.Rearrange(np.arange(4)), (2, 3)),
    (ir.Rearrange.transposing((2, 3), (1, 0)), (2, 3)),
    (ir.Conv(random.normal(size=(4, 1, 2, 3)), (2, 1), ((1, 0), (2, 1)), (1, 2), 2), (2, 2, 5, 6)),
]


@pytest.mark.parametrize(("operation", "shape"), LINEAR)
def test_transpose_and_absolute_value_match_the_matrix(operation, shape):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    images = operation.apply(units)
    assert images.shape[1:] == operation.output_shape(shape)
    matrix = images.reshape(len(units), -1)
    back = operation.transpose(np.eye(matrix.shape[1]).reshape(-1, *images.shape[1:]), shape)
    np.testing.assert_allclose(back.reshape(-1, len(units)), matrix.T, atol=1e-14)
    np.testing.assert_allclose(operation.apply_absolute(units), np.abs(images), atol=1e-14)


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (ir.Product(), [(2, 3, 4), (2, 2, 4)]),
        (ir.Max(), [(2, 5)]),
        (ir.Softmax(np.array([0, -np.inf, 1.0])), [(2, 3)]),
        (ir.Normalise(0.1), [(2, 4)]),
        (ir.Attention(np.zeros((2, 2, 3))), [(2, 2, 4), (2, 3, 4), (2, 3, 5)]),
    ],
)
def test_gradient_matches_finite_differences(operation, shapes):
    graph = single(operation, *shapes)
    point = np.array([[0.3, -0.2, 0.9]])
    values = graph.trace(point)
    upstream = np.cos(np.arange(values[-1].size))[None]
    change = graph.evaluate(point + 1e-6 * np.eye(3)) - graph.evaluate(point - 1e-6 * np.eye(3))
    np.testing.assert_allclose(
        graph.gradient(values, upstream), upstream @ change.T / 2e-6, atol=1e-7
    )


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
def test_function_table_states_the_truth(function):
    x, h = np.linspace(-6, 6, 4001) + 1e-4, 1e-5
    x = x[function.defined(x - 0.1, x + 0.1)]
    slope = (function.value(x + h) - function.value(x - h)) / (2 * h)
    np.testing.assert_allclose(function.derivative(x), slope, rtol=1e-6, atol=1e-8)
    second = (function.derivative(x + h) - function.derivative(x - h)) / (2 * h)
    assert (np.abs(second) <= function.curvature(x - h, x + h) * (1 + 1e-6) + 1e-9).all()
    cuts = [c + k * function.period for c in function.kinks + function.bends for k in (-1, 0, 1)]
    for i in np.flatnonzero((second[:-1] * second[1:] < -1e-14) & (np.diff(x) < 0.01)):
        assert any(x[i] <= cut <= x[i + 1] for cut in cuts), f"unlisted bend near {x[i]}"
