"""Splits the assertions into alternatives that each have one input box.

Only disjunctions that bound inputs are split, and several are multiplied out only while the
product is small. One that is left whole stays in the formula, exactly, and the hull of its
options narrows the box.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import product

from onnx_verify.options import Options
from onnx_verify.spec.vnnlib.logic import Bound, Choice, Conjunction, all_of, any_of

MAX_PRODUCT = 1024
_MAX_COPIES = 2**20


def split(assertions: Conjunction, options: Options) -> tuple[Conjunction, list[Conjunction]]:
    """What holds everywhere, and alternatives of which one must hold. No two share a box."""
    splitter = _Splitter(options)
    common, alternatives = splitter.factor(assertions)
    return common, splitter.merge(alternatives, tightest(common.bounds))


def tightest(bounds: Iterable[Bound]) -> dict[int, float]:
    limits: dict[int, float] = {}
    for side, limit in bounds:
        if limit < limits.get(side, math.inf):
            limits[side] = limit
    return limits


def _hull(choices: Iterable[Choice]) -> tuple[Bound, ...]:
    """Bounds that follow from the choices."""
    bounds: list[Bound] = []
    for choice in choices:
        if choice.has_bounds:
            first, *rest = (tightest(each.bounds + _hull(each.choices)) for each in choice.options)
            for other in rest:
                first = {side: max(first[side], other[side]) for side in other if side in first}
            bounds += first.items()
    return tuple(bounds)


class _Splitter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._copies_left = _MAX_COPIES

    def factor(self, whole: Conjunction) -> tuple[Conjunction, list[Conjunction]]:
        kept = [choice for choice in whole.choices if not choice.has_bounds]
        factors = [(self._options_of(each), each) for each in whole.choices if each.has_bounds]
        if len(factors) > 1:  # The alternatives of a lone one are merged by the caller.
            factors = [(self.merge(options, {}), choice) for options, choice in factors]
        factors.sort(key=lambda factor: len(factor[0]), reverse=True)
        if not self._may_multiply([options for options, _ in factors]):
            kept += [choice for options, choice in factors[1:] if len(options) != 1]
            factors[1:] = [factor for factor in factors[1:] if len(factor[0]) == 1]
        certain = [options[0] for options, _ in factors if len(options) == 1]
        common = all_of([Conjunction(whole.bounds + _hull(kept), whole.atoms, (*kept,)), *certain])
        several = [options for options, _ in factors if len(options) != 1]
        return common, several[0] if len(several) == 1 else [*map(all_of, product(*several))]

    def _may_multiply(self, factors: list[list[Conjunction]]) -> bool:
        several = [options for options in factors if len(options) != 1]
        if len(several) < 2 or not all(several):
            return True
        if sum(math.log2(len(options)) for options in several) > math.log2(MAX_PRODUCT):
            return False
        count = math.prod(map(len, several))
        return self._may_copy(
            sum(count // len(options) * each.size() for options in several for each in options)
        )

    def _may_copy(self, items: int) -> bool:
        """One allowance for the whole property keeps its alternatives linear in its size."""
        if items > self._copies_left:
            return False
        self._copies_left -= items
        return True

    def _options_of(self, choice: Choice) -> list[Conjunction]:
        found: list[Conjunction] = []
        for option in choice.options:
            if not any(inner.has_bounds for inner in option.choices):
                found.append(option)
                continue
            common, alternatives = self.factor(option)
            if self._may_copy(common.size() * (len(alternatives) - 1)):
                found += (all_of([common, each]) for each in alternatives)
            else:
                found.append(option._replace(bounds=option.bounds + _hull(option.choices)))
        return found

    def merge(
        self, alternatives: list[Conjunction], outer: Mapping[int, float]
    ) -> list[Conjunction]:
        """Joins those that have the same box within `outer`, and drops those that have none."""
        by_box: dict[tuple[Bound, ...], list[Conjunction]] = {}
        for each in alternatives:
            self._options.check_deadline()
            limits, box = tightest(each.bounds), []
            for bound in each.bounds:
                side, limit = bound
                if -limit > limits.get(side ^ 1, math.inf) or -limit > outer.get(
                    side ^ 1, math.inf
                ):
                    break
                if limit == limits[side] < outer.get(side, math.inf):
                    box.append(bound)
            else:
                by_box.setdefault(tuple(sorted(set(box))), []).append(each)
        merged = []
        for bounds, same in by_box.items():
            self._options.check_deadline()
            rest = same[0] if len(same) == 1 else any_of(each._replace(bounds=()) for each in same)
            merged.append(Conjunction(bounds, rest.atoms, rest.choices))
        return merged
