import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tokenizers import Tokenizer

ZOO = Path(__file__).parents[2] / "zoo"
EXAMPLES = [
    ("sentiment", "a warm and funny film", "positive"),
    ("sentiment", "a dull and tedious mess", "negative"),
    ("medical_1", "How do I treat a skin infection?", "medical"),
    ("medical_2", "How do I treat a skin infection?", "medical"),
    ("yelp_1", "the staff is friendly and the food is great .", "positive"),
    ("yelp_2", "the waiter was rude and the soup was cold .", "negative"),
]


def classify(name, feed):
    scores = onnxruntime.InferenceSession(ZOO / name / "model.onnx").run(None, feed)[0]
    return json.loads((ZOO / name / "config.json").read_text())["id2label"][str(scores.argmax())]


@pytest.mark.parametrize(("name", "text", "label"), EXAMPLES)
def test_text_models_classify_and_never_truncate(name, text, label):
    if not (ZOO / name).exists():
        pytest.skip("left out of the source distribution")
    tokenizer = Tokenizer.from_file(str(ZOO / name / "tokenizer.json"))
    assert classify(name, {"input_ids": [tokenizer.encode(text).ids]}) == label
    assert len(tokenizer.encode("a " * 1000)) == 1002


def test_digits_reads_its_example():
    image = np.asarray(Image.open(ZOO / "digits/seven.png"), np.float32) / 255
    assert classify("digits", {"image": image[None, None]}) == "7"


def test_zoo_is_small():
    assert sum(path.stat().st_size for path in ZOO.rglob("*") if path.is_file()) < 10e6
