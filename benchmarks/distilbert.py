"""Pretrained DistilBERT: radii round one word, and where the precision goes.

scripts/export distilbert/distilbert-base-uncased-finetuned-sst-2-english FOLDER
python benchmarks/distilbert.py FOLDER
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from processes import run_verifier
from tables import Rows, markdown

import onnx_verify
from onnx_verify import ir
from onnx_verify.api.perturbation import setting_of
from onnx_verify.attack import smallest_broken_radius
from onnx_verify.enclose import propagate
from onnx_verify.solve import margin_graph

HEADLINE = "a warm and funny film .", "funny"
QUERIES = [  # sentence, word, norm and the first radius to try
    (*HEADLINE, "2", 0.005),
    (*HEADLINE, "inf", 0.0002),
    ("a dull and tired story .", "dull", "2", 0.005),
    ("the acting is superb .", "superb", "2", 0.005),
    ("i wanted to leave .", "leave", "2", 0.005),
    ("beautiful from start to finish", "beautiful", "2", 0.005),
]
COSTS = ["seconds", "cpu_seconds", "peak_mb"]


def setting_for(folder, text, word, norm):
    position = 1 + text.split().index(word)  # these sentences have one token for each word
    ball = {"norm": norm, "positions": [position]}
    options = onnx_verify.Options(threads=1)
    return setting_of(onnx_verify.load(folder), onnx_verify.Case(text=text), ball, options)


def attack(*query):
    setting = setting_for(*query)
    subject, options = setting.subject, onnx_verify.Options(timeout=20, threads=1).started()
    margins = margin_graph(subject.network.graph, subject.condition)
    formula = subject.condition.formula
    broken = smallest_broken_radius(
        margins, setting.neighbourhood, formula, options, subject.confirm
    )
    return broken and broken.radius


def layers(folder, text, word, norm, radius):
    """After each norm: the mean radius of the input's symbols, and of all the errors."""
    setting, lines = setting_for(folder, text, word, norm), []
    graph = setting.subject.network.graph

    def observe(domain, value, x):
        if value and isinstance(graph.nodes[value - 1].operation, ir.Normalise):
            radii = (x.extent_of(parts)[0] for parts in x.split([domain.input_source]))
            linear, errors = (float(np.mean(each)) for each in radii)
            block, place = divmod(len(lines) + 1, 2)
            name = f"{('attention', 'feed-forward')[place]} {block}" if lines else "embedding"
            lines.append([name, linear, errors, errors / linear])

    propagate(graph, setting.neighbourhood.ball(radius), onnx_verify.Options(), observe)
    return markdown(["Norm after", "Linear part", "Errors", "Ratio"], lines)


def apart(function, *arguments):
    """In another process, as the memory of this one would count against the measured ones."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def ladder(rows, args, text, word, norm, radius):
    """Goes up from a radius that is proved, or down from one that is not."""
    key, position = {"text": text, "norm": norm}, 1 + text.split().index(word)
    for step in range(4):
        if not rows.get(**key, radius=radius):
            ball = ["--text", text, "--positions", position, "--norm", norm, "--eps", radius]
            flags = ["--effort", "forward", "--threads", args.threads, "--memory", "6GB"]
            answer, cost = run_verifier("robust", args.folder, *ball, *flags)
            rows.add(**key, radius=radius, verdict=answer["verdict"], **cost)
        proved = [row for row in rows.where(**key) if row["verdict"] == "verified"]
        if proved and (step >= args.rises or len(proved) < len(rows.where(**key))):
            return max(proved, key=lambda row: float(row["radius"]))
        radius = float(f"{radius * (1.25 if proved else 0.6):.2g}")
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rises", type=int, default=1, choices=range(4), help="steps of 25%%")
    parser.add_argument("--layers", action="store_true", help="the table by layer instead")
    args = parser.parse_args()
    if args.layers:
        print(layers(args.folder, *QUERIES[0]))
        return
    rows = Rows("distilbert", ["text", "norm", "radius"], ["verdict", *COSTS])
    attacks, lines = Rows("distilbert_attacks", ["text", "norm"], ["radius"]), []
    for text, word, norm, radius in QUERIES:
        if not attacks.get(text=text, norm=norm):
            attacks.add(text=text, norm=norm, radius=apart(attack, args.folder, text, word, norm))
        broken = attacks.get(text=text, norm=norm)["radius"]
        best = ladder(rows, args, text, word, norm, radius) or {}
        figures = best.get("radius"), broken and float(broken), *map(best.get, COSTS)
        lines.append([text.replace(word, f"**{word}**"), f"ℓ{norm}".replace("inf", "∞"), *figures])
    print(markdown(["Sentence", "Norm", "Proved", "Attack", "Seconds", "CPU s", "Peak MB"], lines))


if __name__ == "__main__":
    main()
