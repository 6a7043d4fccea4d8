"""Radii on DeepT's own networks, beside those of DeepT and of an attack."""

import sys
from statistics import fmean

import numpy as np
from radii import NORMS, Study, Subject, parser, read_jsonl
from tables import markdown, read_csv

BASELINES = ["zonotope --no-softmax-sum", "zonotope"]
OURS = ["factored --effort forward", "factored"]


def sentences(folder):
    """Each case as its subject and its known radii."""
    rows = read_csv(folder / "radii.csv")
    published = {r["sst_test_index"]: r for r in rows if r["method"] == "deept_fast"}
    for row in rows:
        if row["method"] == "deept_fast_no_sum":
            number, ids = row["sst_test_index"], [int(word) for word in row["input_ids"].split()]
            model, position = folder / "model.onnx", int(row["position"])
            yield (
                Subject(folder.name, number, model, ids, row["norm"], position),
                {
                    "DeepT": float(published[number]["certified_radius"]),
                    "no_sum": float(row["certified_radius"]),
                    "attack": float(row["attack_radius"]),
                },
            )


def images(folder, count):
    """The first `count` images of each norm, and all others that DeepT was rerun on."""
    known = {(row["id"], row["norm"]): row for row in read_csv(folder / "attack.csv")}
    pixels = np.load(folder / "images.npz")["images"] / 255
    for case in read_jsonl(folder / "cases.jsonl"):
        row = known[str(case["id"]), case["norm"]]
        if not case["repeat"] and (case["id"] < count or row["no_sum_radius"]):
            image = pixels[case["image_row"]].reshape(1, 28, 28)
            yield (
                Subject(folder.name, case["id"], folder / "model.onnx", image, case["norm"]),
                {
                    "DeepT": float(row["published_radius"]),
                    "no_sum": float(row["no_sum_radius"] or "nan"),
                    "attack": float(row["attack_radius"]),
                },
            )


def groups(cases):
    for model in dict.fromkeys(case["model"] for case in cases):
        for norm, sign in NORMS.items():
            if chosen := [c for c in cases if (c["model"], c["norm"]) == (model, norm)]:
                yield [f"`{model}`", sign, len(chosen)], chosen


def gain(cases, method):
    ratios = [case[method] / case["no_sum"] for case in cases]
    return f"{fmean(ratios):.3f} ({min(ratios):.3f})"


def main():
    arguments = parser(__doc__, "deept")
    arguments.add_argument("--images", type=int, default=10, help="for each norm")
    arguments.add_argument("--ours", nargs="*", choices=OURS, default=OURS, help="methods to add")
    args = arguments.parse_args()
    methods = BASELINES + args.ours
    study, cases = Study("deept_published", args.seconds, precision=0.005), []
    for subject, radii in [
        *sentences(args.data / "sst_3layer"),
        *images(args.data / "mnist_vit", args.images),
    ]:
        guess = np.fmin(radii["DeepT"], radii["no_sum"])
        for method in methods:
            guess = radii[method] = study.radius(subject, method, guess)
        if None not in radii.values():
            cases.append(subject.key | radii)

    first, names = ["Network", "Norm", "Cases"], [f"`{method}`" for method in methods]
    print("Radius over DeepT's without its sum-to-one step: mean (least)\n")
    rerun = groups([case for case in cases if case["no_sum"] > 0])
    ratios = ([*name, *(gain(chosen, method) for method in BASELINES)] for name, chosen in rerun)
    print(markdown([*first, *names[: len(BASELINES)]], ratios))
    print("\nMean radius\n")
    means = (
        [*name, *(fmean(case[key] for case in chosen) for key in ["DeepT", *methods, "attack"])]
        for name, chosen in groups(cases)
    )
    print(markdown([*first, "DeepT", *names, "Attack"], means))
    for case in cases:
        if max(case[method] for method in methods) >= case["attack"]:
            sys.exit(f"a false proof: {case}")


if __name__ == "__main__":
    main()
