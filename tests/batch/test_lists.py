from dataclasses import replace

import pytest
from batch_folders import reaches, save_with_external_weights, write_benchmark

from onnx_verify.batch.answer import Answer
from onnx_verify.batch.instances import Instance, read_instances, witness_files
from onnx_verify.batch.results import Record, Row, read_rows
from onnx_verify.batch.scoring import read_expected, score
from onnx_verify.batch.stamps import stamps_of
from onnx_verify.errors import InputError
from onnx_verify.options import Options


@pytest.mark.parametrize(
    "text",
    [
        "sum.onnx,near.vnnlib,300",
        "\ufeff\r\n./sum.onnx, near.vnnlib ,300.0,\r\n,,\r\n",
        "model;property;timeout (s)\rsum.onnx;near.vnnlib;300,0\r",
        'Timeout\tVNNLIB\tONNX\n3e2\t"near.vnnlib"\t.\\sum.onnx.gz',
        "# a; b; c; d\nfirst,second,third\nsum.onnx,near.vnnlib.gz,300",
    ],
)
def test_lists_as_people_have_them(tmp_path, text):
    path = write_benchmark(tmp_path / "toy")
    path.write_bytes(text.encode())
    (instance,) = read_instances(path)
    assert instance.key() == ("toy", "sum.onnx", "near.vnnlib")
    assert [file.name for file in instance.files()] == ["sum.onnx.gz", "near.vnnlib"]
    assert instance.timeout == 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no instances"),
        ("a.onnx,p.vnnlib,soon", "line 1: the timeout must be a number"),
        ("\na.onnx,p.vnnlib", "line 2: expected the columns model, property, timeout"),
        ("a.onnx,p.vnnlib,0", "more than 0"),
        ("a.onnx;p.vnnlib;1.800", "ambiguous"),
        ("p.vnnlib,a.onnx,5", "model must come before"),
        ('"a.onnx,p.vnnlib,5', "unexpected end"),
    ],
)
def test_a_bad_list_names_its_fault(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_instances(tmp_path / "list.csv")


def test_a_folder_of_benchmarks(tmp_path):
    for name in ("b", "a/1.0"):
        write_benchmark(tmp_path / name)
    assert [each.category for each in read_instances(tmp_path)] == ["a/1.0", "a/1.0", "b", "b"]
    assert [each.category for each in read_instances(tmp_path / "b")] == ["b", "b"]


def test_counterexamples_get_the_competitions_names_unless_they_clash(tmp_path):
    models = ["onnx/n.onnx.gz", "a/m.onnx", "b/m.onnx"]
    keys = [Instance("toy", model, "v/p_0.5.vnnlib", 1, tmp_path).key() for model in models]
    files = witness_files(keys)
    assert str(files[keys[0]]) == "toy/n_p_0.5.counterexample.gz"
    assert len(set(files.values())) == 3


@pytest.mark.parametrize(("cut", "left"), [(0, "c"), (1, "c"), (12, "bc")])
def test_a_record_resumes_after_its_last_whole_row(tmp_path, cut, left):
    listed = [Instance("toy", name, "p", 1, tmp_path) for name in "abc"]
    record = Record(tmp_path, listed, {})
    for instance in listed[:2]:
        record.add(instance, Answer("unknown", "too wide", seconds=2))
    whole = (tmp_path / "results.csv").read_bytes()
    (tmp_path / "results.csv").write_bytes(whole[: len(whole) - cut])
    record = Record(tmp_path, listed, {})
    assert "".join(each.model for each in record.remaining()) == left
    for instance in reversed(record.remaining()):
        record.add(instance, Answer("unsat"))
    record.put_in_order()
    rows = read_rows(tmp_path / "results.csv")
    assert [row.model for row in rows] == ["a", "b", "c"]
    assert rows[0].reason == "too wide"


def test_another_file_named_results_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("epoch,loss\n1,0.5")
    with pytest.raises(InputError, match="line 1: expected the columns"):
        Record(tmp_path, [], {})
    assert (tmp_path / "results.csv").read_text() == "epoch,loss\n1,0.5"


def test_a_row_is_run_again_only_if_its_question_changed(tmp_path):
    path, out = write_benchmark(tmp_path / "toy"), tmp_path / "out"

    def left(timeout=60, **settings):
        listed = [replace(each, timeout=timeout) for each in read_instances(path)]
        record = Record(out, listed, stamps_of(listed, Options(**settings)))
        remaining = record.remaining()
        assert len(read_rows(out / "results.csv")) == len(listed) - len(remaining)
        for each in remaining:
            record.add(each, Answer("sat" if each.property == "near.vnnlib" else "timeout"))
        return [each.property.removesuffix(".vnnlib") for each in remaining]

    assert left() == ["near", "far"]
    assert left(30, threads=1, memory=2**30) == []
    assert left(90) == ["far"]
    path.with_name("near.vnnlib").write_text(reaches(0.5))
    assert left() == ["near"]
    assert left(method="interval") == ["near", "far"]
    path.with_name("sum.onnx.gz").unlink()
    assert left() == []


def test_external_weights_are_part_of_the_question(tmp_path):
    listed = read_instances(write_benchmark(tmp_path, ["split.onnx,far.vnnlib,60"]))
    save_with_external_weights(tmp_path / "split.onnx")
    before = stamps_of(listed, Options())
    (tmp_path / "weights.bin").write_bytes(bytes(8))
    assert before and stamps_of(listed, Options()) not in (before, {})


def test_a_name_is_never_written_as_a_formula(tmp_path):
    listed = [Instance("toy", "=1+1", 'p,"q"', 1, tmp_path)]
    Record(tmp_path, listed, {}).add(listed[0], Answer("unsat"))
    assert (tmp_path / "results.csv").read_text() == 'toy,./=1+1,"p,""q""",0.000,unsat,0.000\n'
    assert Record(tmp_path, listed, {}).remaining() == []


def test_results_saved_again_with_decimal_commas(tmp_path):
    (tmp_path / "results.csv").write_bytes(b"toy;a.onnx;p.vnnlib;0,000;sat;1,731\r\n")
    assert read_rows(tmp_path / "results.csv") == [Row("toy", "a.onnx", "p.vnnlib", "sat", 1.731)]


def test_scoring(tmp_path):
    (tmp_path / "expected.csv").write_text(
        "onnx,vnnlib,verdict,solved_by,best_seconds\n"
        f"./a,p,sat,{'tool;' * 30},1.5\nb,p,sat,x,2\nc,p,open,,\nd,p,unsat,x,3"
    )
    results = zip("abcd", ["sat", "unsat", "unsat", "timeout"], strict=True)
    rows = [Row("toy", model, "p", result, 1.0) for model, result in results]
    expected = read_expected(tmp_path, [row.key() for row in rows])
    scored = score(rows, expected)
    assert (scored.points, scored.disagreements) == (10 - 150 + 10, [(rows[1], "sat")])
    assert expected[rows[0].key()].seconds == 1.5
    with pytest.raises(InputError, match="names none"):
        read_expected(tmp_path, [Row("toy", "z", "p", "sat", 1.0).key()])
