"""What every verb does round its query: start the clock, limit the threads, note the time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from threadpoolctl import threadpool_limits

from onnx_verify.options import Options
from onnx_verify.solve.result import Answer

Progress = Callable[[str], None]
A = TypeVar("A", bound=Answer)


@contextmanager
def running(options: Options | None) -> Iterator[Options]:
    options = (options or Options()).started()
    if options.threads is None:
        yield options
    else:
        with threadpool_limits(options.threads):
            yield options


def timed(query: Callable[[Options], A], options: Options | None) -> A:
    start = time.monotonic()
    with running(options) as started:
        return replace(query(started), seconds=time.monotonic() - start)
