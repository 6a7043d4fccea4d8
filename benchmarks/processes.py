"""Runs the command line in a fresh process, and measures that process."""

import json
import os
import subprocess
import sys
import time


def run_verifier(*arguments):
    """The command's JSON answer, and its wall time, CPU time and peak memory."""
    # As after a plain install: BLAS picks its own kernels, and bytecode is cached.
    unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-m", "onnx_verify", *map(str, arguments), "--json"]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed with status {os.waitstatus_to_exitcode(status)}: {' '.join(command)}")
    return json.loads(output), {
        "seconds": round(time.monotonic() - start, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mb": round(usage.ru_maxrss / 1024),
    }
