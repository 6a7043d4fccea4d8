"""Every exported classifier: is it read correctly, and are its bounds sound and tight?

    python benchmarks/exports.py [--data DIR] [--only PART_OF_A_NAME] [--seconds N]

Results go to out/exports*.csv, and a second run continues where the first stopped.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from tables import SHARED, Rows, markdown, read_csv

import onnx_verify
from onnx_verify.api.perturbation import setting_of
from onnx_verify.api.samples import as_case
from onnx_verify.attack import attack
from onnx_verify.crosscheck import crosscheck
from onnx_verify.solve import Query, decide
from onnx_verify.solve.query import margin_graph

RADII = [10.0**power for power in range(-6, 2)]
SAMPLES = 48
OPTIONS = onnx_verify.Options(effort="refine", timeout=10, threads=1)
TIGHT_UP_TO, TIGHT = 1e-4, 1.1


def is_read_as_listed(entry, path):
    found = onnx_verify.inspect(path, path.with_suffix(".npz"))
    if entry["expected"] == "refuse":
        return not found.supported and all(line.startswith("node ") for line in found.unsupported)
    heads = " ".join(str(block.heads) for block in found.attention_blocks)
    counts = heads, str(found.norm_layers)
    return found.supported and counts == (entry["heads_per_block"], entry["norm_layers"])


def jacobian_widths(graph, region):
    (count,) = graph.shape(graph.output)
    values = graph.trace(np.repeat(region.middle()[None], count, axis=0))
    low, high = region.bounds()
    return (np.abs(graph.gradient(values, np.eye(count))) * (high - low)).reshape(count, -1).sum(1)


def measure(subject, region):
    """Cross-checks the forward bounds, and tries to prove a ball that the attack has broken."""
    network, condition = subject.network, subject.condition
    check = crosscheck(subject.classifier.model, network, [region], OPTIONS, SAMPLES)
    margins = margin_graph(network.graph, condition)
    found = attack(
        margins, region, condition.formula, OPTIONS, lambda x: subject.confirm(region, x)
    )
    cells = {"violations": check.violations, "broken": int(found.counterexample is not None)}
    if cells["broken"]:
        unattacked = decide(Query(network.graph, region, condition), OPTIONS)
        cells["false_proof"] = int(unattacked.verdict == "verified")
    if check.lower is not None:
        least = jacobian_widths(network.graph, region)
        cells["nan"] = int(np.isnan([check.lower, check.upper]).any())
        cells["ratio"] = np.max(
            (check.upper - check.lower)[least > 0] / least[least > 0], initial=1
        )
        beyond = np.maximum(check.lower - check.outputs, check.outputs - check.upper)
        cells["beyond"] = beyond.max(initial=0) / max(1, np.abs(check.outputs).max())
    return cells


def run(entry, path, models, balls):
    if models.get(model=path.stem) is None:
        models.add(
            model=path.stem, expected=entry["expected"], ok=int(is_read_as_listed(entry, path))
        )
    left = [radius for radius in RADII if balls.get(model=path.stem, radius=radius) is None]
    if entry["expected"] == "verify" and left:
        case = as_case(path.with_suffix(".npz"), None)
        setting = setting_of(onnx_verify.load(path), case, {}, OPTIONS)
        for radius in left:
            cells = measure(setting.subject, setting.neighbourhood.ball(radius))
            balls.add(model=path.stem, radius=radius, **cells)


def report(models, balls):
    for expected in ("verify", "refuse"):
        rows = models.where(expected=expected)
        wrong = [row["model"] for row in rows if row["ok"] != "1"]
        print(f"{expected}: {len(rows) - len(wrong)} of {len(rows)} as the manifest says", *wrong)
    lines = []
    for radius in RADII:
        rows = balls.where(radius=radius)
        ratios = [float(row["ratio"]) for row in rows if row["ratio"]]
        totals = (
            sum(int(row[k] or 0) for row in rows)
            for k in ("violations", "nan", "broken", "false_proof")
        )
        tight = sum(ratio <= TIGHT for ratio in ratios)
        # Beyond this the Jacobian no longer says how wide the true range is.
        widths = [tight, float(np.median(ratios or 0))] if radius <= 0.01 else [None, None]
        lines.append([f"{radius:g}", len(ratios), *totals, *widths])
    header = ["Radius", "Bounded", "Violations", "NaN", "Broken", "Broken yet proved"]
    print(markdown([*header, "Within 10% of the Jacobian", "Median ratio"], lines))
    for row in balls.where():
        if float(row["radius"]) <= TIGHT_UP_TO and float(row["ratio"] or "inf") > TIGHT:
            print(f"wide: {row['model']} at {row['radius']}: {float(row['ratio'] or 'inf'):.3g}")
    by_excess = sorted(balls.where(), key=lambda row: float(row["beyond"] or 0))
    for model, row in {row["model"]: row for row in by_excess}.items():
        if float(row["beyond"] or 0) > 1e-6:
            print(f"rounded beyond its bounds: {model}, by {float(row['beyond']):.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SHARED / "exports")
    parser.add_argument("--only", default="", help="models whose name holds this")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no model after this")
    args, start = parser.parse_args(), time.monotonic()
    models = Rows("exports", ["model"], ["expected", "ok"])
    values = ["violations", "nan", "broken", "false_proof", "ratio", "beyond"]
    balls = Rows("exports_bounds", ["model", "radius"], values)
    for entry in read_csv(args.data / "manifest.csv"):
        if args.only in entry["file"] and time.monotonic() - start < args.seconds:
            run(entry, args.data / entry["file"], models, balls)
    report(models, balls)


if __name__ == "__main__":
    main()
