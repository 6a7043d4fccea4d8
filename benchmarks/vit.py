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


def measure(rows, args):
    deadline = time.monotonic() + args.seconds
    with (args.data / "instances.csv").open(newline="", encoding="utf-8") as file:
        instances = list(csv.reader(file))
    for model, query, limit in instances:
        if args.only in query and not rows.get(query=query) and time.monotonic() < deadline:
            path = next(args.data.glob(f"{query}*"))
            network = next(args.data.glob(f"{model}*"))
            flags = ["--timeout", args.timeout or limit, "--threads", args.threads]
            answer, cost = run_verifier("verify", path, "--network", network, *flags)
            rows.add(query=query, model=model, **(answer | cost))


def summary(rows):
    models = sorted({row["model"] for row in rows.where()})
    groups = {Path(model).stem: rows.where(model=model) for model in models} | {"all": rows.where()}
    for name, group in groups.items():
        verdicts = [row["verdict"] for row in group]
        seconds, cpu, memory = ([float(row[key]) for row in group] for key in VALUES[2:])
        counts = len(group), verdicts.count("verified"), verdicts.count("falsified")
        yield name, *counts, median(seconds), median(cpu), max(memory)


def against_peer(rows, path):
    for peer in read_csv(path):
        own = rows.get(query=peer["vnnlib"])
        if own and peer["method"] == "alpha-beta-CROWN":
            bound = float(peer["min_margin_lower_bound"] or -math.inf)
            theirs, ours = float(peer["cpu_seconds"]), float(own["cpu_seconds"])
            ratio = theirs / ours if bound > 0 else None
            yield Path(peer["vnnlib"]).stem, bound > 0, theirs, own["verdict"], ours, ratio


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
    print(markdown(header, against_peer(rows, args.peers)))


if __name__ == "__main__":
    main()
