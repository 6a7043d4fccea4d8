"""Tensors that depend on the perturbed input, before they become IR.

Moving, scaling and shifting entries makes no operation: it only changes a `View`. Patterns can
therefore be proved by comparing index arrays, whatever route an exporter took.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NoReturn, TypeAlias
from weakref import ref

import numpy as np

from onnx_verify import ir
from onnx_verify.arrays import Array, Shape
from onnx_verify.graph.limits import check_size

ROUNDING = 1e-14  # what a few float64 operations on a constant can change, relatively


class Unsupported(Exception):
    """A node cannot be lowered. The message gives the reason and what would work instead."""


@lru_cache(maxsize=8)
def counting(size: int) -> Array:
    """0, 1, 2, ..., shared by tensors of one size: such indices are most of a graph's memory."""
    numbers = np.arange(size)
    numbers.flags.writeable = False
    return numbers


@dataclass(eq=False)
class Term:
    """An IR operation applied to views. The perturbed input is the term with no operation.

    Attributes:
        origin, operator: The node that it came from, as messages name it, and that node's kind.
        heads: For attention, the number of heads that the model has.
        row_mask: For a softmax, the largest mask on a whole row. It rounds the runtime's scores.
    """

    operation: ir.Operation | None
    inputs: tuple["View", ...]
    shape: Shape
    origin: str = ""
    operator: str = ""
    heads: int = 0
    row_mask: float = 0.0
    users: list["ref[Term]"] = field(default_factory=list, repr=False)

    def view(self) -> "View":
        check_size(self.shape)
        return View(self, counting(prod(self.shape)).reshape(self.shape), np.ones(()), np.zeros(()))


@dataclass(frozen=True, eq=False)
class View:
    """`scale * source.flat[index] + offset`. Where `index` is -1 the entry is `offset` alone.

    `scale` and `offset` broadcast to `index`. Only entries with index -1 may be infinite or NaN.
    """

    source: Term | None
    index: Array
    scale: Array
    offset: Array

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            "a weight or setting of it depends on the perturbed tensor; it must be constant"
        )

    @property
    def shape(self) -> Shape:
        return self.index.shape

    @property
    def ndim(self) -> int:
        return self.index.ndim

    @property
    def size(self) -> int:
        return self.index.size

    @property
    def live(self) -> Array:
        return np.asarray(self.index >= 0)

    @property
    def operation(self) -> ir.Operation | None:
        return self.source.operation if self.source else None

    @property
    def inputs(self) -> tuple["View", ...]:
        return self.source.inputs if self.source else ()

    def full(self, array: Array) -> Array:
        return np.broadcast_to(array, self.shape)

    def move(self, how: Callable[[Array], Any]) -> "View":
        """The view with its entries moved as `how` moves those of an array."""
        index = np.asarray(how(self.index))
        check_size(index.shape)
        scale, offset = (
            part.reshape(()) if part.size == 1 else np.asarray(how(self.full(part)))
            for part in (self.scale, self.offset)
        )
        return View(self.source, index, scale, offset)

    def reshape(self, shape: Any) -> "View":
        return self.move(lambda array: array.reshape(shape))

    def transpose(self, axes: Any) -> "View":
        return self.move(lambda array: array.transpose(axes))

    def swapaxes(self, first: int, second: int) -> "View":
        return self.move(lambda array: array.swapaxes(first, second))

    def __getitem__(self, key: Any) -> "View":
        return self.move(lambda array: array[key])

    def broadcast(self, shape: Shape) -> "View":
        shape = np.broadcast_shapes(self.shape, shape)
        check_size(shape)
        return View(self.source, np.broadcast_to(self.index, shape), self.scale, self.offset)

    def pick(self, positions: Array) -> "View":
        """The entries at these flat positions, and zero where a position is -1."""
        return self.move(lambda array: array.reshape(-1)[positions]).replaced(positions < 0, 0.0)

    def replaced(self, mask: Array, values: Any) -> "View":
        """The view with constants where `mask` holds."""
        if not mask.any():
            return self
        index, offset = np.where(mask, -1, self.index), np.where(mask, values, self.offset)
        return View(self.source, index, self.scale, offset)

    def times(self, factor: Any) -> "View":
        factor = np.asarray(factor, np.float64)
        index = self.broadcast(factor.shape).index
        scale, finite = self.scale * factor, np.isfinite(self.scale * factor)
        if not finite.all():
            if (~finite & (index >= 0)).any():
                raise Unsupported("it multiplies by infinity or NaN, or divides by zero")
            scale = np.where(finite, scale, 1.0)
        if not factor.all():
            index, scale = np.where(factor == 0, -1, index), np.where(factor == 0, 1.0, scale)
        return View(self.source, index, np.asarray(scale), np.zeros(())).plus(self.offset * factor)

    def plus(self, shift: Any) -> "View":
        offset = np.asarray(self.offset + np.asarray(shift, np.float64))
        index = self.broadcast(offset.shape).index
        if not np.isfinite(offset).all():
            index = np.where(np.isfinite(offset), index, -1)
        return View(self.source, index, self.scale, offset)

    def varying_part(self) -> "View":
        return View(self.source, self.index, self.scale, np.zeros(()))

    def in_order(self) -> bool:
        """Whether it holds each entry of its term once, in the term's flat order."""
        whole = self.source is not None and self.size == prod(self.source.shape)
        return whole and np.array_equal(self.index.ravel(), counting(self.size))

    def over(self, source: "View") -> "View":
        """This view with `source` in the place of its term."""
        source = source.reshape(self.shape) if self.in_order() else source.pick(self.index)
        return source.times(self.scale).plus(self.offset)

    def operands(self) -> list["View"]:
        """For a view of an entrywise operation, the operands of each of its entries."""
        return [operand.pick(self.index) for operand in self.inputs]

    def equals(self, other: "View") -> bool:
        """Whether both have the same entries in the same flat order."""
        if self.source is not other.source or self.size != other.size:
            return False
        if self.shape != other.shape:
            other = other.reshape(self.shape)
        return (
            np.array_equal(self.index, other.index)
            and bool((close(self.scale, other.scale) | ~self.live).all())
            and bool(close(self.offset, other.offset).all())
        )


Tensor: TypeAlias = Array | View


def close(a: Any, b: Any, tolerance: float = ROUNDING) -> Array:
    gap = np.abs(a - b)
    return np.asarray((a == b) | (gap <= tolerance * np.minimum(np.abs(a), np.abs(b))))


def as_view(tensor: Tensor) -> View:
    if isinstance(tensor, View):
        return tensor
    offset = np.asarray(tensor, np.float64)
    return View(None, np.broadcast_to(-1, offset.shape), np.ones(()), offset)


def applied(operation: ir.Operation, *inputs: View) -> View:
    """The result of an operation. Statistics that are taken twice become one term."""
    source = inputs[0].source
    shared = source is not None and isinstance(operation, ir.Sum | ir.Centre | ir.Elementwise)
    users = source.users if source and shared else []
    for user in filter(None, (weak() for weak in users[-8:])):
        same = type(user.operation) is type(operation) and vars(user.operation) == vars(operation)
        if same and user.inputs[0].shape == inputs[0].shape and user.inputs[0].equals(inputs[0]):
            return user.view()
    term = Term(operation, inputs, operation.output_shape(*(view.shape for view in inputs)))
    users.append(ref(term))
    return term.view()


def ancestors(view: View, known: Callable[[Term], Any] = lambda term: False) -> Iterator[Term]:
    """The terms that `view` depends on, each after its inputs, back to those that are `known`."""
    seen: set[Term] = set()
    stack = [(view.source, False)]
    while stack:
        term, ready = stack.pop()
        if term is not None and ready:
            yield term
        elif term is not None and term not in seen and not known(term):
            seen.add(term)
            stack.append((term, True))
            stack.extend((operand.source, False) for operand in reversed(term.inputs))


def compact(array: Array, matters: Array | None = None) -> Array:
    """`array` with length one on every axis along which the entries that matter are equal."""
    if array.size > 1 and matters is not None and not matters.all():
        array = np.where(matters, array, np.nan)
    for axis, length in enumerate(array.shape):
        if length > 1:
            top = np.fmax.reduce(array, axis, keepdims=True)
            if not (array < top).any():
                array = top
    return np.where(np.isnan(array), 1.0, array)
