"""What every operation offers, and the two that only add."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnx_verify.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    """A function of tensors with static shapes, each of rank one or more.

    Arrays that go in and out have one more axis in front, the batch. They may be views of each
    other, so no one writes into them.
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    @abstractmethod
    def evaluate(self, *inputs: Array) -> Array: ...

    @abstractmethod
    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        """For each input, the gradient of `sum(upstream * output)`."""

    def astype(self, dtype: type[np.floating[Any]]) -> Self:
        """This operation with its constants in another float type, for untrusted searches."""
        arrays = {
            name: value.astype(dtype, copy=False)
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f"
        }
        return replace(self, **arrays) if arrays else self


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """The sum of any number of tensors of one shape."""

    def evaluate(self, *inputs: Array) -> Array:
        return sum(inputs[1:], inputs[0])

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return (upstream,) * len(inputs)


@dataclass(frozen=True, eq=False)
class Shift(Operation):
    """`x + offset`, where `offset` broadcasts to the shape of `x`."""

    offset: Array

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0] + self.offset)

    def gradient(self, upstream: Array, output: Array, *inputs: Array) -> tuple[Array, ...]:
        return (upstream,)
