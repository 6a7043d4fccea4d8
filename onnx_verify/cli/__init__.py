"""The command line. Its modules load NumPy only inside commands, so that `--help` is quick."""

import time
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits with its status."""
    started = time.monotonic()
    from onnx_verify.cli.app import run

    run(arguments, started)
