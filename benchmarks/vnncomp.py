"""VNN-COMP's benchmarks through `batch`: what is solved, what is wrong, and a cactus plot.

A run resumes, and a row that timed out is run again when it is given a longer `--timeout`.
"""

import argparse
import math
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from tables import OUT, ROOT, SHARED, markdown

from onnx_verify.batch.instances import read_instances
from onnx_verify.batch.results import read_rows
from onnx_verify.batch.run import run_batch
from onnx_verify.batch.scoring import Known, read_expected, score
from onnx_verify.options import Options
from onnx_verify.report.charts import cactus

# For each benchmark, how many instances α,β-CROWN solved on a GPU in 2024 (2021 from `test` on).
PUBLISHED = {
    "acasxu": 185,
    "safenlp": 150,
    "dist_shift": 19,
    "collins_rul_cnn": 20,
    "cora": 14,
    "tllverifybench": 7,
    "linearizenn": 9,
    "test": 3,
    "oval21": 7,
    "cifar10_resnet": 9,
    "verivital": 8,
    "mnistfc": 16,
    "eran_sigmoid": 15,
}
# The published answers conflict on these, but each has a checked counterexample.
KNOWN_SAT = re.compile(
    r"acasxu .*_1_3_.* .*prop_2\.|dist_shift .*index1166_|tllverifybench .*N=32_0\.vnnlib"
    r"|oval21 .*wide_kw-img4386|verivital .*(avgpool.*prop_(4|10|16)_0\.04|maxpool.*prop_14_0\.004)"
)
HEADER = [
    *("Benchmark", "Instances", "Solved", "sat", "unsat", "Wrong", "Errors"),
    *("Median (s)", "Slowest (s)", "α,β-CROWN"),
]


class Paused(Exception):
    """The run has had its `--minutes`."""


def name_of(each):
    return f"{each.category} {each.model} {each.property}"


def run(instances, arguments):
    stop = time.monotonic() + 60 * arguments.minutes

    def on_row(row):
        print(f"{row.result:8}{row.seconds:7.1f} s  {name_of(row)}", file=sys.stderr, flush=True)
        if time.monotonic() > stop:
            raise Paused

    options = Options(timeout=arguments.timeout, threads=arguments.threads, memory=arguments.memory)
    chosen = [each for each in instances if re.search(arguments.only, name_of(each))]
    with suppress(Paused):
        run_batch(chosen, arguments.out, options, on_row=on_row)


def solved(rows):
    return [row for row in rows if row.result in ("sat", "unsat")]


def line(name, count, rows, known, published):
    results, seconds = [row.result for row in rows], [row.seconds for row in solved(rows)]
    times = [round(pick(seconds), 1) if seconds else None for pick in (median, max)]
    verdicts = len(seconds), results.count("sat"), results.count("unsat")
    faults = len(score(rows, known).disagreements), results.count("error")
    return [name, count, *verdicts, *faults, *times, published]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "vnncomp")
    parser.add_argument("--out", type=Path, default=OUT / "vnncomp")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "images" / "vnncomp.png")
    parser.add_argument("--timeout", type=float, default=120, help="caps each instance's own")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--memory", type=int, help="in bytes, for each instance")
    parser.add_argument("--only", default="", help="a pattern for 'benchmark model property'")
    parser.add_argument("--minutes", type=float, default=math.inf, help="pause after so long")
    arguments = parser.parse_args()

    instances = [each for name in PUBLISHED for each in read_instances(arguments.data / name)]
    known = read_expected(arguments.data, (each.key() for each in instances))
    known |= {i.key(): Known("sat", None) for i in instances if KNOWN_SAT.search(name_of(i))}
    run(instances, arguments)

    rows, lines = read_rows(arguments.out / "results.csv"), []
    for name, published in PUBLISHED.items():
        count = sum(each.category == name for each in instances)
        lines.append(line(name, count, [r for r in rows if r.category == name], known, published))
    lines.append(line("all", len(instances), rows, known, sum(PUBLISHED.values())))
    print(markdown(HEADER, lines))
    found = sum(row.result == "sat" for row in rows if KNOWN_SAT.search(name_of(row)))
    print(f"\n{len(rows)} of {len(instances)} run; {found} disputed counterexamples found")
    best = [answer.seconds for answer in known.values() if answer.seconds is not None]
    times = {"onnx-verify": [row.seconds for row in solved(rows)], "best published time": best}
    cactus(times).savefig(arguments.plot, dpi=110)

    faults = [row for row, _ in score(rows, known).disagreements]
    faults += [row for row in rows if row.result == "error"]
    if faults:
        sys.exit("\n".join(f"{name_of(row)}: {row.result} {row.reason or ''}" for row in faults))


if __name__ == "__main__":
    main()
