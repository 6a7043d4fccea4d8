"""The default `radius` search round one word of the SST sentences, against its own attack.

A case that the attack breaks at no radius is left out of the means.
"""

import math
import sys
import time
from statistics import fmean

from radii import Subject, parser, read_jsonl
from tables import Rows, markdown

from onnx_verify.options import Options
from onnx_verify.solve import search_radius

MODELS = ["centred_3", "centred_6", "layernorm_3", "layernorm_gelu_3"]
VALUES = ["radius", "attack", "passes", "cpu_seconds"]


def search(subject):
    query = subject.graph, subject.neighbourhood, subject.condition, subject.confirm
    start = time.process_time()
    radii = search_radius(*query, Options(threads=1))
    if radii.proved >= (radii.broken or math.inf):
        sys.exit(f"a false proof: {subject.key}")
    figures = radii.proved, radii.broken, radii.propagations, time.process_time() - start
    return dict(zip(VALUES, figures, strict=True))


def main():
    arguments = parser(__doc__, "sst")
    arguments.add_argument("--models", nargs="+", default=MODELS)
    args = arguments.parse_args()
    rows, deadline = Rows("tightness", ["model", "id"], VALUES), time.monotonic() + args.seconds
    lines = []
    for model in args.models:
        for case in read_jsonl(args.data / "cases.jsonl"):
            if not rows.get(model=model, id=case["id"]) and time.monotonic() < deadline:
                path, ids = args.data / f"{model}.onnx", case["input_ids"]
                subject = Subject(model, case["id"], path, ids, position=case["position"])
                rows.add(model=model, id=case["id"], **search(subject))
        if done := [row for row in rows.where(model=model) if row["attack"]]:
            radius, attack, *costs = (fmean(float(row[key]) for row in done) for key in VALUES)
            lines.append(
                [f"`{model}`", len(done), radius, attack, f"{radius / attack:.1%}", *costs]
            )
    print(
        markdown(["Model", "Cases broken", "Proved", "Attack", "Share", "Passes", "CPU s"], lines)
    )


if __name__ == "__main__":
    main()
