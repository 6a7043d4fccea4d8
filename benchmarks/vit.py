"""The competition's vision transformers, each in a fresh `onnx-verify verify` process."""

import argparse
import csv
import math
import time
from pathlib import Path
from statistics import median

from processes import run_verifier
from tables import SHARED, Rows, markdown, read_csv

VALUES = ["verdict", "margin", "seconds", "cpu_seconds", "peak_mb"]


def verify(args, model, query, *flags):
    network, path = (next(args.data.glob(f"{name}*")) for name in (model, query))
    answer, cost = run_verifier("verify", path, "--network", network, *flags)
    return answer | cost


def measure(rows, args):
    deadline = time.monotonic() + args.seconds
    with (args.data / "instances.csv").open(newline="", encoding="utf-8") as file:
        instances = list(csv.reader(file))
    for model, query, limit in instances:
        if args.only in query and not rows.get(query=query) and time.monotonic() < deadline:
            flags = ["--timeout", args.timeout or limit, "--threads", args.threads]
            rows.add(query=query, model=model, **verify(args, model, query, *flags))


def summary(rows):
    models = sorted({row["model"] for row in rows.where()})
    groups = {Path(model).stem: rows.where(model=model) for model in models} | {"all": rows.where()}
    for name, group in groups.items():
        verdicts = [row["verdict"] for row in group]
        seconds, cpu, memory = ([float(row[key]) for row in group] for key in VALUES[2:])
        counts = len(group), verdicts.count("verified"), verdicts.count("falsified")
        yield name, *counts, median(seconds), median(cpu), max(memory)


def against_peer(args):
    """On one thread, as the peer was measured; the median of five runs."""
    for peer in read_csv(args.peers):
        if args.only in peer["vnnlib"] and peer["method"] == "alpha-beta-CROWN":
            runs = [verify(args, peer["onnx"], peer["vnnlib"], "--threads", 1) for _ in range(5)]
            proves = float(peer["min_margin_lower_bound"] or -math.inf) > 0
            theirs, ours = float(peer["cpu_seconds"]), median(run["cpu_seconds"] for run in runs)
            ratio = theirs / ours if proves else None
            yield Path(peer["vnnlib"]).stem, proves, theirs, runs[0]["verdict"], ours, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "vnncomp" / "vit")
    parser.add_argument("--peers", type=Path, default=SHARED / "peers" / "vit-auto-lirpa.csv")
    parser.add_argument("--only", default="", help="only properties whose path holds this text")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--timeout", type=float, help="instead of each instance's own limit")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start nothing after this")
    args = parser.parse_args()
    rows = Rows("vit", ["query"], ["model", *VALUES])
    measure(rows, args)
    header = ["Model", "Instances", "Proved", "`sat`", "Median s", "Median CPU s", "Peak MB"]
    print(markdown(header, summary(rows)), end="\n\n")
    header = ["Instance", "α,β-CROWN proves", "CPU s", "Ours", "CPU s", "Times faster"]
    print(markdown(header, against_peer(args)))


if __name__ == "__main__":
    main()
