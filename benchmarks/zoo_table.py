"""Table 2 of the polynomial-zonotope paper on the zoo: an ℓ∞ ball round every token."""

import gzip
import json
import sys
import time
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from radii import METHODS, ONE_PASS, Study, Subject, parser
from tables import ROOT, Rows, markdown
from tokenizers import Tokenizer

BASELINE = "zonotope"
OURS = ["factored --effort forward", "factored"]
HEADER = ["Method", "Mean radius", f"× `{BASELINE}`", "Mean volume", "Largest volume", "Seconds"]
OWN_SENTENCES = {
    "medical": [
        ("How do I treat a skin infection that keeps coming back?", 1),
        ("Is it normal to have chest pain after running?", 1),
        ("What is a good name for a black cat?", 0),
    ],
    "yelp_sentences": [
        ("the staff is friendly and the food is great .", 1),
        ("the waiter was rude and the soup was cold .", 0),
        ("never going back , it was a waste of money .", 0),
    ],
}


@dataclass(frozen=True)
class Setting:
    """`tokens` and `g_max` are those of the paper's Table 3."""

    corpus: str
    tokens: int
    g_max: int
    rho_lims: tuple[int, ...]


@dataclass(frozen=True)
class Measured:
    """One sentence's radii and times by method, and how many numbers move."""

    radii: dict[str, float]
    seconds: dict[str, float]
    size: int


SETTINGS = {
    "medical_2": Setting("medical", 21, 1000, (1, 2, 5)),
    "yelp_2": Setting("yelp_sentences", 27, 1000, (1, 2, 5)),
    "medical_1": Setting("medical", 21, 4000, (1, 2, 10, 100)),
    "yelp_1": Setting("yelp_sentences", 27, 4000, (1, 2, 10, 100)),
}


def labelled_sentences(data, corpus):
    """By row number, or a few sentences written for this script if there is no data."""
    path = data / f"{corpus}_test.jsonl.gz"
    if not path.exists():
        print(f"{path} is missing, so the built-in sentences are used", file=sys.stderr)
        return {f"own-{number}": row for number, row in enumerate(OWN_SENTENCES[corpus])}
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    return {str(number): (row["text"], row["label"]) for number, row in enumerate(rows)}


def subjects(name, data):
    """The sentences that are short enough and classified correctly."""
    setting, folder = SETTINGS[name], ROOT / "zoo" / name
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for number, (text, label) in labelled_sentences(data, setting.corpus).items():
        if len(ids := tokenizer.encode(text).ids) <= setting.tokens:
            subject = Subject(name, number, folder / "model.onnx", ids)
            if subject.label == label:
                yield subject


def methods(setting, args):
    expanded = replace(ONE_PASS, method="expanded", g_max=setting.g_max)
    return {
        **{name: METHODS[name] for name in ("interval", BASELINE)},
        **{
            f"expanded --rho-lim {rho_lim:g}": replace(expanded, rho_lim=rho_lim)
            for rho_lim in args.rho_lims or setting.rho_lims
        },
        **{name: METHODS[name] for name in args.ours},
    }


def measure(study, times, subject, options):
    """Finds each method's radius. Then it times them in a row, so that they meet the same load."""
    radii, guess = {}, None
    for method in options:
        guess = radii[method] = study.radius(subject, method, guess, options[method])
    if None in radii.values():
        return None
    key = {"model": subject.key["model"], "id": subject.key["id"]}
    if not all(times.get(**key, method=method) for method in options):
        if time.monotonic() > study.deadline:
            return None
        for method, radius in radii.items():
            times.add(**key, method=method, seconds=subject.query(options[method], radius)[1])
    seconds = {method: float(times.get(**key, method=method)["seconds"]) for method in options}
    radii["attack"] = study.radius(subject, "attack")
    return Measured(radii, seconds, subject.network.centre.size)


def lines(cases):
    base = fmean(case.radii[BASELINE] for case in cases)
    for method in cases[0].radii:
        mean = fmean(case.radii[method] for case in cases)
        volumes = [(case.radii[method] / case.radii[BASELINE]) ** case.size for case in cases]
        seconds = None if method == "attack" else fmean(case.seconds[method] for case in cases)
        yield f"`{method}`", mean, f"{mean / base:.3f}", fmean(volumes), max(volumes), seconds


def main():
    arguments = parser(__doc__, "text")
    arguments.add_argument("--models", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments.add_argument("--sentences", type=int, default=20)
    arguments.add_argument("--rho-lims", nargs="+", type=float)
    arguments.add_argument("--ours", nargs="*", choices=OURS, default=OURS, help="methods to add")
    args = arguments.parse_args()
    # A volume is the radius to the power of about 130, so the radius needs more digits than usual.
    study = Study("zoo_table", args.seconds, precision=3e-4)
    times = Rows("zoo_times", ["model", "id", "method"], ["seconds"])
    for name in args.models:
        options = methods(SETTINGS[name], args)
        chosen = islice(subjects(name, args.data), args.sentences)
        if cases := [case for each in chosen if (case := measure(study, times, each, options))]:
            print(f"`{name}`, {len(cases)} sentences:\n\n{markdown(HEADER, lines(cases))}\n")
    study.check()


if __name__ == "__main__":
    main()
