import json

import numpy as np
import onnxruntime
import pytest
from command_line import save_linear, save_slope
from PIL import Image
from text_models import WORDS, save_classifier, save_tokenizer

import onnx_verify as ov
from onnx_verify.api import balls
from onnx_verify.solve import Outcome

ORIGIN = np.zeros(2)


@pytest.fixture
def slope(tmp_path):
    return ov.load(save_slope(tmp_path / "slope.onnx"))


@pytest.fixture
def folder(tmp_path):
    save_classifier(tmp_path / "model.onnx")
    save_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "NO", "1": "YES"}}))
    return tmp_path


def assert_brackets(result, true_radius):
    assert 0.98 * true_radius < result.radius <= true_radius * (1 + 1e-6)
    assert true_radius * (1 - 1e-6) <= result.attack_radius < 1.02 * true_radius


@pytest.mark.parametrize(("norm", "radius"), [("inf", 1 / 7), (2, 1 / 5), (1, 1 / 4)])
def test_the_radii_of_a_linear_model_bracket_the_true_one(slope, norm, radius):
    assert_brackets(ov.radius(slope, ORIGIN, norm=norm), radius)


def test_positions_and_clip_narrow_the_ball(slope):
    assert_brackets(ov.radius(slope, ORIGIN, positions=[0]), 1 / 3)
    assert_brackets(ov.radius(slope, ORIGIN, clip=(0, 1)), 1 / 4)


def test_an_inner_tensor_can_be_perturbed(slope):
    result = ov.radius(slope, ORIGIN, at="scores")
    assert_brackets(result, 1 / 2)
    assert list(result.counterexample) == ["scores"]


def test_a_counterexample_is_in_the_ball_and_fools_the_file(slope):
    result = ov.robust(slope, ORIGIN, eps=0.15)
    assert result.verdict == "falsified"
    assert np.abs(result.counterexample["x"].astype(np.float64)).max() <= 0.15
    (scores,) = onnxruntime.InferenceSession(slope.name).run(None, result.counterexample)
    assert scores.argmax() == 1


def test_a_wrong_label_is_falsified_by_the_input_itself(slope):
    result = ov.robust(slope, ORIGIN, eps=0.01, label=1, options=ov.Options(effort="forward"))
    assert result.verdict == "falsified" and not result.counterexample["x"].any()
    assert result.lower == pytest.approx([0.97, -0.04])
    found = ov.radius(slope, ORIGIN, label=1)
    assert (found.radius, found.attack_radius) == (0, 0)


def test_mean_and_std_leave_the_radius_in_pixel_units(tmp_path):
    weight = np.zeros((12, 2))
    weight[:4, 0], weight[8:, 1] = 1, 1  # the red and the blue plane
    save_linear(tmp_path / "model.onnx", weight, [0, 0], shape=[3, 2, 2])
    picture = tmp_path / "red.png"
    Image.new("RGB", (2, 2), (255, 0, 0)).save(picture)
    mean, std = [0.5, 0.5, 0.1], [0.25, 0.5, 0.5]
    result = ov.radius(tmp_path / "model.onnx", picture, mean=mean, std=std, clip=(0, 1))
    assert_brackets(result, (2 + 0.2) / (4 + 2))
    assert "pixel units" in result.region
    settings = {"image_mean": mean, "image_std": std}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert ov.radius(tmp_path, picture, clip=(0, 1)).radius == result.radius


def test_a_folder_brings_its_tokenizer_and_class_names(folder):
    result = ov.robust(folder, text="a warm film", eps=1e-4, label=None)
    assert result.tokens == ("[CLS]", "a", "warm", "film", "[SEP]")
    assert (result.verdict, result.label_name) == ("verified", ("NO", "YES")[result.predicted])
    assert ov.robust(folder, text="a warm film", eps=0, label="yes").label == 1


def test_padding_and_other_positions_stay_fixed(folder):
    save_tokenizer(folder / "tokenizer.json", length=7)
    case = ov.Case(text="a warm film", positions=(2,))
    assert ov.robust(folder, case, eps=0).positions == (0, 1, 2, 3, 4)
    result = ov.robust(folder, case, eps=100, positions="case")
    moved = (result.counterexample["words"] != result.centre).any(-1)
    assert moved.tolist() == [[False, False, True, False, False, False, False]]


def test_the_words_in_the_proved_ball_are_listed(folder):
    table = np.random.default_rng(1).normal(size=(len(WORDS), 4))
    table[WORDS.index("movie")] = table[WORDS.index("film")] + 1e-5
    table[WORDS.index("kind")] = table[WORDS.index("warm")] - 1e-5
    save_classifier(folder / "model.onnx", table=table)
    result = ov.radius(folder, text="a warm film", words=True)
    assert {at: words for at, words in result.words.items() if words} == {
        2: ("kind",),
        3: ("movie",),
    }
    assert result.sentences == 4


def test_a_false_proof_raises_the_alarm(slope, monkeypatch):
    monkeypatch.setattr(balls, "decide", lambda *_: Outcome("verified", margin=0.5))
    with pytest.raises(ov.SoundnessAlarm):
        ov.robust(slope, ORIGIN, eps=1)


def test_a_misspelt_keyword_is_not_ignored(slope):
    with pytest.raises(TypeError, match="position"):
        ov.robust(slope, ORIGIN, eps=1, position=[0])
