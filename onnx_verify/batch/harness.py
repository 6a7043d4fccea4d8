"""Answers one instance for the competition's harness: `MODEL PROPERTY RESULTS TIMEOUT`."""

import argparse
import sys
from pathlib import Path

from onnx_verify.batch.answer import Answer
from onnx_verify.batch.instances import stored
from onnx_verify.batch.isolation import run_isolated
from onnx_verify.errors import InputError
from onnx_verify.options import Options


def main() -> None:
    parser = argparse.ArgumentParser(prog="run_instance.sh v1 CATEGORY")
    for name in ("model", "property", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("timeout", type=float)
    arguments = parser.parse_args()
    try:
        # If we are killed, the answer of an earlier instance must not be read as ours.
        arguments.results.write_text("timeout\n")
    except OSError as error:
        parser.error(f"cannot write {arguments.results}: {error.strerror}")
    try:
        options = Options(timeout=arguments.timeout)
        answer = run_isolated(stored(arguments.model), stored(arguments.property), options)
    except InputError as error:
        answer = Answer("error", str(error))
    arguments.results.write_text("\n".join(filter(None, [answer.result, answer.witness])) + "\n")
    if answer.reason:
        print(f"{answer.result}: {answer.reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
