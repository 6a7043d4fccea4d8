"""How long the command takes to start, and how closely it keeps `--timeout`.

python benchmarks/startup.py [--runs N]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from tables import markdown

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
trivial (float[1, 1] x) => (float[1, 1] y) { y = Relu(x) }
"""
PROPERTY = """
(declare-const X_0 Real) (declare-const Y_0 Real)
(assert (>= X_0 -1)) (assert (<= X_0 1)) (assert (>= Y_0 2))
"""
LONG_TEXT = " ".join(["a warm and funny film with a moving story ,"] * 6)


def seconds(arguments, folder):
    """Wall and CPU time of the whole process, with its bytecode cached as after an install."""
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    command = [sys.executable, "-m", "onnx_verify", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=cached)
    wall, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, query = folder / "trivial.onnx", folder / "trivial.vnnlib"
        onnx.save(onnx.parser.parse_model(MODEL), model)
        query.write_text(PROPERTY)
        commands = {
            "`--help`": ["--help"],
            "`verify`, one ReLU": ["verify", query, "--network", model],
            "`radius --timeout 2`, 62 tokens": [
                *("radius", "zoo:sentiment", "--text", LONG_TEXT, "--timeout", 2)
            ],
        }
        rows = []
        for title, arguments in commands.items():
            seconds(arguments, folder)
            walls, cpus = zip(*(seconds(arguments, folder) for _ in range(runs)), strict=True)
            rows.append([title, statistics.median(walls), max(walls), statistics.median(cpus)])
    print(markdown(["command", "median s", "most s", "median CPU s"], rows))
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
