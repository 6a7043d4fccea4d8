"""What the radius tables share: their subjects, the methods by name, and a resumable search."""

import argparse
import functools
import json
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tables import SHARED, Rows

from onnx_verify.attack import smallest_broken_radius
from onnx_verify.graph import load_model, specialise
from onnx_verify.options import Options
from onnx_verify.reference import Reference
from onnx_verify.solve import Query, Radii, decide, margin_graph, search_radius
from onnx_verify.solve.radius import PRECISION
from onnx_verify.spec.conditions import Condition
from onnx_verify.spec.regions import Neighbourhood

NORMS = {"1": "ℓ1", "2": "ℓ2", "inf": "ℓ∞"}
ONE_PASS = Options(effort="forward", threads=1, timeout=3600)
METHODS = {
    "interval": replace(ONE_PASS, method="interval"),
    "zonotope --no-softmax-sum": replace(ONE_PASS, method="zonotope", softmax_sum=False),
    "zonotope": replace(ONE_PASS, method="zonotope"),
    "zonotope --precise-last": replace(ONE_PASS, method="zonotope", precise_last=True),
    "zonotope-precise": replace(ONE_PASS, method="zonotope-precise"),
    "factored --effort forward": ONE_PASS,
    "factored": replace(ONE_PASS, effort="refine"),
}
# Where a search with refinement takes too long: a lower bound on what it would find.
ONE_STEP, STEP = "factored, one step", 1.08

load = functools.cache(load_model)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8-sig").splitlines() if line]


def parser(description, folder):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, default=SHARED / folder)
    arguments.add_argument(
        "--seconds",
        type=float,
        default=math.inf,
        help="start no search after this time; the next run goes on from there",
    )
    return arguments


class Subject:
    """The balls round one input, which move one token or everything."""

    def __init__(self, name, number, path, value, norm="inf", position=None):
        self.key = {"model": name, "id": number, "norm": norm}
        self.model = load(path)
        (port,) = self.model.inputs
        self.network = specialise(self.model, {port.name: np.asarray(value, port.dtype)[None]})
        self.graph, centre = self.network.graph, self.network.centre
        unit = np.zeros(centre.shape)
        unit[0, slice(None) if position is None else position] = 1
        self.neighbourhood = Neighbourhood(centre, unit, norm)
        scores = self.graph.evaluate(centre[None])[0]
        self.label = int(scores.argmax())
        self.condition = Condition.class_changes(self.label, len(scores))

    def confirm(self, ball, point):
        point = ball.snap(point, self.network.dtype)
        if point is None:
            return None
        return (
            point if Reference(self.model, self.network).run(point).answer != self.label else None
        )

    def attack(self):
        margins = margin_graph(self.graph, self.condition)
        broken = smallest_broken_radius(
            margins, self.neighbourhood, self.condition.formula, ONE_PASS, self.confirm
        )
        return broken.radius if broken else math.inf

    def prove(self, options, broken, guess, precision):
        """The proved radius, and the CPU seconds for each radius that was tried."""
        query = self.graph, self.neighbourhood, self.condition, self.confirm, options
        start = time.process_time()
        found = search_radius(*query, known=Radii(broken=broken), guess=guess, precision=precision)
        return found.proved, (time.process_time() - start) / found.propagations

    def query(self, options, radius):
        """Whether one query with no attack proves the radius, and its CPU seconds."""
        start = time.process_time()
        query = Query(self.graph, self.neighbourhood.ball(radius), self.condition)
        return decide(query, options.started()).verdict == "verified", time.process_time() - start


@dataclass
class Study:
    """Radii by model, case, norm and method, kept in `out/NAME.csv`."""

    name: str
    seconds: float
    precision: float = PRECISION

    def __post_init__(self):
        self.rows = Rows(self.name, ["model", "id", "norm", "method"], ["radius", "seconds"])
        self.deadline = time.monotonic() + self.seconds

    def radius(self, subject, method, guess=None, options=None):
        """The stored radius, or a new search's; None once the time is up."""
        if row := self.rows.get(**subject.key, method=method):
            return float(row["radius"])
        if method != "attack" and time.monotonic() > self.deadline:
            return None
        start, options = time.process_time(), options or METHODS.get(method)
        if method == "attack":
            radius, seconds = subject.attack(), time.process_time() - start
        elif method == ONE_STEP:
            if (radius := self.radius(subject, "factored --effort forward", guess)) is None:
                return None
            proved, seconds = subject.query(replace(METHODS["factored"], timeout=60), STEP * radius)
            radius *= STEP if proved else 1
        elif options.effort == "forward":
            # Above the attack's radius, so that a false proof would show in `check`.
            limit = 1.05 * self.radius(subject, "attack")
            radius, seconds = subject.prove(options, limit, guess, self.precision)
        else:  # just as the `radius` command searches
            radius, seconds = subject.prove(
                options, self.radius(subject, "attack"), None, PRECISION
            )
        self.rows.add(**subject.key, method=method, radius=radius, seconds=round(seconds, 4))
        spent = time.process_time() - start
        print(*subject.key.values(), method, f"{radius:.5g} ({spent:.1f} s)", file=sys.stderr)
        return radius

    def column(self, name, **cells):
        """A column of the stored rows with these cells, by case."""
        return {row["id"]: float(row[name]) for row in self.rows.where(**cells)}

    def check(self):
        """Fails if any proved radius reaches the attack's."""
        for attack in self.rows.where(method="attack"):
            for row in self.rows.where(**{name: attack[name] for name in ("model", "id", "norm")}):
                if row["method"] != "attack" and float(row["radius"]) >= float(attack["radius"]):
                    sys.exit(f"a false proof: {row}, but the attack breaks {attack['radius']}")
