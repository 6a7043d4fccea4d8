"""Runs pieces of a batch on every core. NumPy and BLAS release the interpreter's lock."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from onnx_verify.arrays import Array
from onnx_verify.options import Options

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    options: Options
    count: int
    memory: int
    _pool: ThreadPoolExecutor

    def map(self, work: Callable[[Array], Result], items: Array, piece: int) -> list[Result]:
        """`work` on slices of at most `piece` items. Raises `OutOfTime` past the deadline."""

        def run(part: Array) -> Result:
            self.options.check_deadline()
            with np.errstate(all="ignore"):
                return work(part)

        pieces = math.ceil(len(items) / piece)
        if pieces == 1 and len(items) < piece // 4:
            return [run(items)]
        pieces = min(self.count * math.ceil(pieces / self.count), len(items))
        parts = np.array_split(items, pieces) if pieces else []
        return list(self._pool.map(run, parts) if self.count > 1 else map(run, parts))


@contextmanager
def workers_for(options: Options) -> Iterator[Workers]:
    count = options.thread_count()
    with threadpool_limits(1), ThreadPoolExecutor(count) as pool, np.errstate(all="ignore"):
        yield Workers(options, count, options.memory_budget(), pool)
