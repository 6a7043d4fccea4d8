"""Holds Hypothesis's random ONNX graphs against onnxruntime, all five methods and brute force.

    python benchmarks/random_graphs.py [--graphs 10000] [--minutes M]

Every graph gets one of the three norms, `factored`, `interval`, and one of the other three methods
in turn. Some also get the rules for wide layers, the refined bound, or a whole verdict against a
grid over two inputs.

A run that was cut short goes on where it stopped. The exit status is 1 if anything failed.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from tables import ROOT, Rows, markdown

sys.path.insert(0, str(ROOT / "tests"))

import random_trials as trials
from random_models import recipes

BATCH = 250
PUBLISHED = ("expanded", "zonotope", "zonotope-precise")


def hold(recipe, radius, norm, turn, folder):
    model, network = trials.load(recipe, folder)
    region = trials.ball(network, radius, norm)
    points = trials.hard_points(network, region)
    methods = ["factored", "interval", PUBLISHED[turn % 3]]
    bounded = trials.hold_enclosures(model, network, region, points, methods)
    counts = Counter(f"tried by {method}" for method in methods)
    counts.update({f"bounded by {method}": count for method, count in bounded.items()})
    if turn % 4 == 2:
        counts.update(["tried by the rules for wide layers"])
        with trials.as_if_wide():
            trials.hold_enclosures(model, network, region, points, ["factored"])
    if turn % 20 == 1:
        counts.update(["tried against a grid"])
        region = trials.ball(network, radius, norm, free=2)
        effort = "branch" if turn % 40 == 1 else "refine"
        points = trials.grid(region, 41)
        options = replace(trials.OPTIONS, effort=effort, timeout=0.3)
        counts += trials.hold_verdicts(network.graph, region, points, options)
    if turn % 20 in (0, 1, 2):
        with trials.as_if_wide() if turn % 20 == 2 else nullcontext():
            refined = trials.hold_refinement(network.graph, region, points)
        counts.update(f"refined by {stage}" for stage in refined)
    return counts


def run_batch(number, folder):
    counts, seen = Counter(), set()

    @seed(number)
    @settings(
        max_examples=2 * BATCH,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(recipes(), trials.RADII, st.sampled_from(trials.NORMS))
    def draw(recipe, radius, norm):
        if recipe in seen or counts["graphs"] == BATCH:
            return
        turn = number * BATCH + counts["graphs"]
        counts.update(["graphs", f"norm {norm}"])
        seen.add(recipe)
        try:
            counts.update(hold(recipe, radius, norm, turn, folder))
        except Exception as error:
            counts["failures"] += 1
            print(f"{recipe}, {radius!r}, {norm!r}, {turn}: {error!r}", file=sys.stderr)

    draw()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=10_000)
    parser.add_argument("--minutes", type=float, default=float("inf"))
    arguments = parser.parse_args()
    rows, total = Rows("random_graphs", key=["batch"], values=["counts"]), Counter(failures=0)
    end = time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as folder:
        for number in range(-(-arguments.graphs // BATCH)):
            if rows.get(batch=number) is None and time.monotonic() < end:
                rows.add(batch=number, counts=json.dumps(run_batch(number, Path(folder))))
            if row := rows.get(batch=number):
                total.update(json.loads(row["counts"]))
    print(markdown(["", "count"], sorted(total.items())))
    return 1 if total["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
