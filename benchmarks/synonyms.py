"""Synonym queries: DeepT's 135 SST cases, and one query of over a billion sentences.

python benchmarks/synonyms.py [--data DIR] [--threads N] [--budget SECONDS]
"""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path

from tables import SHARED, Rows, markdown, read_csv

import onnx_verify

LIMIT = 60
BILLION_MODEL = "zoo:sentiment"
BILLION_TEXT = "a warm , funny and beautifully acted film with a wonderful cast and a moving story"


def run_cases(folder, rows, threads, budget):
    classifier = onnx_verify.load(folder)
    options = onnx_verify.Options(timeout=LIMIT, threads=threads)
    end = time.monotonic() + budget
    for case in onnx_verify.read_cases(folder / "synonym_cases.jsonl"):
        if rows.get(id=case.id) is None and time.monotonic() < end:
            result = onnx_verify.synonyms(classifier, case, options=options)
            rows.add(id=case.id, **{name: getattr(result, name) for name in rows.columns[1:]})


def disagreement(row, known):
    """How our answer conflicts with the sentences that were run for the reference, if it does."""
    broken, falsified = known["counterexample_found"] == "1", row["verdict"] == "falsified"
    if broken and not falsified:
        return "a counterexample is known"
    if falsified and not broken and known["enumerated_fully"] == "1":
        return "full enumeration found no counterexample"
    if row["sentences"] != known["sentences"]:
        return "the number of sentences differs"
    # The reference's margins have four decimals.
    if row["margin"] and float(row["margin"]) > float(known["lowest_margin_found"]) + 1e-4:
        return "the proved margin is above that of a real sentence"
    return None


def print_cases(folder, rows):
    known = {row["id"]: row for row in read_csv(folder / "synonym_results.csv")}
    done = rows.where()
    table = []
    for name in [*Counter(row["verdict"] for row in done), "all"]:
        some = [row for row in done if name in (row["verdict"], "all")]
        seconds = [float(row["seconds"]) for row in some]
        counts = [sum(int(row[column]) for row in some) for column in ("sentences", "evaluated")]
        table.append([name, len(some), statistics.median(seconds), max(seconds), *counts])
    print(markdown(["verdict", "cases", "median s", "most s", "sentences", "of them run"], table))
    print(f"\n{len(done)} of {len(known)} cases were run")
    for stage, count in Counter((row["verdict"], row["stage"]) for row in done).most_common():
        print(f"{count:>4} {stage[0]} by {stage[1]}")
    wrong = {row["id"]: why for row in done if (why := disagreement(row, known[row["id"]]))}
    print(f"disagreements: {wrong or 'none'}")


def print_billion(threads):
    classifier = onnx_verify.load(BILLION_MODEL)
    options = onnx_verify.Options(timeout=LIMIT, threads=threads)
    result = onnx_verify.synonyms(classifier, BILLION_TEXT, neighbours=4, options=options)
    print(
        f"{BILLION_MODEL}, {BILLION_TEXT!r}, 4 neighbours: {result.verdict} by {result.stage}, "
        f"{result.sentences:,} sentences, margin {result.margin}, {result.seconds:.2f} s\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "deept" / "sst_3layer")
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--budget", type=float, default=float("inf"), help="start no case after so many seconds"
    )
    arguments = parser.parse_args()
    print_billion(arguments.threads)
    if not arguments.data.is_dir():
        print(f"{arguments.data} is not here, so DeepT's cases are skipped")
        return
    columns = ["verdict", "stage", "margin", "sentences", "evaluated", "seconds"]
    rows = Rows("synonyms", key=["id"], values=columns)
    run_cases(arguments.data, rows, arguments.threads, arguments.budget)
    print_cases(arguments.data, rows)


if __name__ == "__main__":
    main()
