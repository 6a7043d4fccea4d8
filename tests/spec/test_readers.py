import gzip
import io
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from onnx_verify.errors import InputError
from onnx_verify.spec import files, tensors
from onnx_verify.spec.cases import read_cases
from onnx_verify.spec.tensors import fit, fit_inputs, read_arrays, read_input


def port(*shape, name="x", dtype=np.float32):
    return SimpleNamespace(name=name, dtype=np.dtype(dtype), shape=shape, ranked=True)


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), dtype=np.uint8)


@pytest.mark.parametrize("given", [PIXELS, PIXELS[None], PIXELS.transpose(2, 0, 1)])
def test_pictures_fit_either_channel_order(given):
    first, last = fit(given, port(None, 3, 4, 5)), fit(given, port(1, 4, 5, 3))
    assert first.full_scale == 255
    np.testing.assert_allclose(first.array[0], PIXELS.transpose(2, 0, 1) / 255, atol=1e-7)
    np.testing.assert_allclose(last.array[0], PIXELS / 255, atol=1e-7)


def test_picture_files_go_to_the_models_layout(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "colour.png")
    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "grey.png")

    def read(name, *shape):
        return read_input(tmp_path / name, [port(*shape)])["x"].array * 255

    np.testing.assert_allclose(
        read("colour.png", 1, 3, None, None)[0, 1], PIXELS[..., 1], atol=1e-4
    )
    np.testing.assert_allclose(read("grey.png", 1, 4, 5, 3)[0, ..., 2], PIXELS[..., 0], atol=1e-4)
    np.testing.assert_allclose(read("grey.png", 1, 20)[0], PIXELS[..., 0].ravel(), atol=1e-4)
    with pytest.raises(InputError, match="order of"):
        read("colour.png", 1, 60)
    with pytest.raises(InputError, match=r"shape \[1, 3, 8, 8\], not \[3, 4, 5\]"):
        read("colour.png", 1, 3, 8, 8)


@pytest.mark.parametrize(
    ("array", "wanted", "message"),
    [
        (np.array([1.0, np.nan]), port(1, 2), "NaN"),
        (np.array([1e60, 0]), port(1, 2), "cannot hold"),
        (np.array([1.5, 2]), port(1, 2, dtype=np.int64), "cannot hold"),
        (np.array(["a", "b"]), port(1, 2), "must hold numbers"),
        (np.zeros((7, 2)), port(None, 2), "--cases"),
        (np.zeros((7, 2)), port(1, 2), "--cases"),
    ],
)
def test_wrong_arrays_are_refused(array, wanted, message):
    with pytest.raises(InputError, match=message):
        fit(array, wanted)


def test_a_missing_input_is_named():
    with pytest.raises(InputError, match="no array for the input mask"):
        fit_inputs({"x": np.zeros(2)}, [port(2), port(2, name="mask")])


def test_pickles_truncation_and_bombs_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "pickle.npy", np.array([{}], dtype=object))
    np.savez(tmp_path / "whole.npz", x=np.zeros(100))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:-30])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1 << 21))
    monkeypatch.setattr(tensors, "MAX_ARRAY_BYTES", 1 << 20)
    causes = {"pickle.npy": "pickled", "cut.npz": "not a whole", "huge.npy": "more than 1 MB"}
    for name, cause in (causes | {"bomb.npz": "unpacks", "none.npy": "No such file"}).items():
        with pytest.raises(InputError, match=cause):
            read_arrays(tmp_path / name)


def test_the_size_limit_holds_after_decompression(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(bytes(1 << 21)))
    with pytest.raises(InputError, match="limit of 1 MB"):
        files.read_bytes(tmp_path / "a.gz", 1 << 20)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, warm",1\nbad,0\n'),
        ("a.csv", '\ufeff\r\nLabel; Text\r\n1.0;good, warm\r\n;\r\n0;"bad"\r\n\r\n'),
        ("a.tsv", "sentence\tlabel\ngood, warm\t1\nbad\t0"),
        ("a.jsonl", '\ufeff{"text":"good, warm","label":true}\r\n\r\n{"text":"bad","label":0}'),
    ],
)
def test_texts_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    found = [(case.id, case.text, case.label) for case in read_cases(tmp_path / name)]
    assert found == [(0, "good, warm", 1), (1, "bad", 0)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"good,1\n", "must name the columns"),
        ("a.csv", b"text,label\ngood, warm,1\n", "line 2 has 3 cells"),
        ("a.csv", b'text,label\n"good,1\nbad,0\n', "line 3"),
        ("a.csv", "text\ngood\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text,label\n", "no cases"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "stands twice"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", json.dumps({"input_ids": [1, -2]}).encode(), "whole numbers"),
        ("a.jsonl", json.dumps({"input_ids": [1], "synonym_ids": [[], []]}).encode(), "one list"),
        ("a.xlsx", b"", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_data_sets_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_cases(tmp_path / name)


def test_an_array_of_images_with_labels(tmp_path):
    images = np.stack([PIXELS, PIXELS // 2])
    np.savez(tmp_path / "a.npz", images=images, labels=np.uint8([7, 2]), index=[10, 11])
    cases = read_cases(tmp_path / "a.npz")
    assert [case.label for case in cases] == [7, 2]
    fitted = fit_inputs(cases[1].input, [port(1, 4, 5, 3)])["x"]
    np.testing.assert_allclose(fitted.array[0] * 255, images[1], atol=1e-4)


def test_a_case_keeps_its_padding_and_may_hold_its_array(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(
        '{"input_ids": [2, 3], "attention_mask": [1, 1]}\n'
        '{"input_ids": [2, 3, 0], "attention_mask": [1, 1, 0], "text": "a"}\n'
        '{"input": [[0.5, 1]]}\n'
    )
    plain, padded, inline = read_cases(path)
    assert plain.input_ids == (2, 3)
    assert padded.input_ids is padded.text is None
    assert padded.input["attention_mask"].tolist() == [1, 1, 0]
    assert inline.input.tolist() == [[0.5, 1]]
