"""DeepT's table: the radius round one word, by depth and norm, beside the attack's."""

from statistics import fmean, median

from radii import METHODS, NORMS, ONE_STEP, Study, Subject, parser, read_jsonl
from tables import markdown

BASELINE = "zonotope"


def guess(study, subject, method, attack):
    """From the share of the attack's radius that was reached in other norms, or on other cases."""
    model = subject.key["model"]

    def share(row):
        top = study.rows.get(model=model, id=row["id"], norm=row["norm"], method="attack")
        return float(row["radius"]) / float(top["radius"])

    rows = study.rows.where(model=model, method=method)
    rows = [row for row in rows if row["id"] == str(subject.key["id"])] or rows
    return attack * (median(map(share, rows)) if rows else 0.7)


def measure(study, args):
    cases = read_jsonl(args.data / "cases.jsonl")
    cases = sorted(cases, key=lambda case: len(case["input_ids"]))[: args.cases]
    for layers in args.layers:
        name = f"centred_{layers}"
        for norm in args.norms:
            for case in cases:
                path, ids = args.data / f"{name}.onnx", case["input_ids"]
                subject = Subject(name, case["id"], path, ids, norm, case["position"])
                attack = study.radius(subject, "attack")
                for method in args.methods:
                    study.radius(subject, method, guess(study, subject, method, attack))


def lines(study, layers):
    for depth in layers:
        for norm, sign in NORMS.items():
            cells = {"model": f"centred_{depth}", "norm": norm}
            baseline = study.column("radius", **cells, method=BASELINE)
            attack = study.column("radius", **cells, method="attack")
            for method in [*METHODS, ONE_STEP, "attack"]:
                radii = study.column("radius", **cells, method=method)
                if not (cases := radii.keys() & baseline.keys()):
                    continue
                seconds = study.column("seconds", **cells, method=method)
                mean, base, top, time = (
                    fmean(column[case] for case in cases)
                    for column in (radii, baseline, attack, seconds)
                )
                least, share = min(radii[case] for case in cases), f"{mean / top:.0%}"
                yield depth, sign, f"`{method}`", len(cases), least, mean, mean / base, share, time


def main():
    arguments = parser(__doc__, "sst")
    arguments.add_argument("--layers", type=int, nargs="+", default=[3, 6, 12])
    arguments.add_argument("--norms", nargs="+", choices=NORMS, default=["inf", "2", "1"])
    arguments.add_argument("--cases", type=int, help="only so many of the shortest sentences")
    arguments.add_argument(
        "--methods",
        nargs="*",
        choices=[*METHODS, ONE_STEP],
        default=[BASELINE, "factored --effort forward"],
    )
    arguments.add_argument("--precision", type=float, default=0.01, help="relative, of a radius")
    args = arguments.parse_args()
    study = Study("deept_table", args.seconds, args.precision)
    measure(study, args)
    header = ["Layers", "Norm", "Method", "Cases", "Least", "Mean", f"× `{BASELINE}`", "Of attack"]
    print(markdown([*header, "Seconds"], lines(study, args.layers)))
    study.check()


if __name__ == "__main__":
    main()
