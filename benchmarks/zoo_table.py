"""Table 2 of the polynomial-zonotope paper on the zoo: an ℓ∞ ball round every token."""

import gzip
import json
import sys
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from radii import METHODS, ONE_PASS, Study, Subject, parser
from tables import ROOT, markdown
from tokenizers import Tokenizer

BASELINE = "zonotope"
OURS = ["factored --effort forward", "factored"]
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
        "attack": None,
    }


def lines(study, name, chosen, names):
    sizes = {subject.key["id"]: subject.network.centre.size for subject in chosen}
    radii = {method: study.column("radius", model=name, method=method) for method in names}
    cases = [case for case in sizes if all(case in column for column in radii.values())]
    for method in names if cases else []:
        seconds = study.column("seconds", model=name, method=method)
        mean, base = (fmean(radii[each][case] for case in cases) for each in (method, BASELINE))
        volumes = [(radii[method][case] / radii[BASELINE][case]) ** sizes[case] for case in cases]
        row = [len(cases), mean, f"{mean / base:.3f}", fmean(volumes), max(volumes)]
        yield f"`{name}`", f"`{method}`", *row, fmean(seconds[case] for case in cases)


def main():
    arguments = parser(__doc__, "text")
    arguments.add_argument("--models", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments.add_argument("--sentences", type=int, default=20)
    arguments.add_argument("--rho-lims", nargs="+", type=float)
    arguments.add_argument("--ours", nargs="*", choices=OURS, default=OURS, help="methods to add")
    args = arguments.parse_args()
    # A volume is the radius to the power of about 130, so the radius needs more digits than usual.
    study, table = Study("zoo_table", args.seconds, precision=3e-4), []
    for name in args.models:
        chosen = list(islice(subjects(name, args.data), args.sentences))
        options = methods(SETTINGS[name], args)
        for subject in chosen:
            guess = None
            for method in options:
                guess = study.radius(subject, method, guess, options[method])
        table += lines(study, name, chosen, options)
    header = ["Model", "Method", "Sentences", "Mean radius", f"× `{BASELINE}`"]
    print(markdown([*header, "Mean volume", "Largest volume", "Seconds"], table))
    study.check()


if __name__ == "__main__":
    main()
