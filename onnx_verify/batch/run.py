"""A whole batch: what is left of a list is run, and recorded as it finishes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from onnx_verify.batch.instances import Instance
from onnx_verify.batch.local import run_locally
from onnx_verify.batch.results import Record, Row
from onnx_verify.batch.stamps import stamps_of
from onnx_verify.errors import InputError
from onnx_verify.options import Options


def run_batch(
    instances: Sequence[Instance],
    folder: Path,
    options: Options,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_start: Callable[[list[Row]], None] = lambda kept: None,
    on_row: Callable[[Row], None] = lambda row: None,
) -> list[Row]:
    """The rows of all the instances, those of an earlier run into `folder` included.

    `options.timeout` caps each instance's own limit.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    if scheduler is not None and find_spec("distributed") is None:
        raise InputError("--scheduler needs Dask: pip install 'dask[distributed]'")
    capped = [replace(each, timeout=min(each.timeout, options.timeout)) for each in instances]
    try:
        record = Record(folder, capped, stamps_of(capped, options))
        on_start(record.rows())
        if scheduler is None:
            answers = run_locally(record.remaining(), options, jobs or 1)
        else:
            from onnx_verify.batch.cluster import run_on_cluster

            answers = run_on_cluster(record.remaining(), options, jobs, scheduler)
        with closing(answers):
            for instance, answer in answers:
                on_row(record.add(instance, answer))
        record.put_in_order()
    except OSError as error:
        raise InputError(f"cannot write to {error.filename or folder}: {error.strerror}") from None
    return record.rows()
