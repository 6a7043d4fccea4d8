import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from text_models import WORDS, save_tokenizer

from onnx_verify.errors import InputError
from onnx_verify.spec.synonyms import from_ids, from_words, read_word_lists
from onnx_verify.spec.text import TextInputs, Tokenizer
from onnx_verify.spec.vocabulary import nearest_words, sentences_within


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(save_tokenizer(tmp_path / "tokenizer.json", truncation=8))


def ports(*names, length=None):
    return [
        SimpleNamespace(name=n, dtype=np.dtype(np.int64), shape=(1, length), ranked=True)
        for n in names
    ]


def test_a_long_sentence_is_refused_instead_of_truncated(tokenizer):
    sentence = tokenizer.encode("a warm and funny and odd film")
    assert len(sentence.ids) == 9
    with pytest.raises(InputError, match="has 9 tokens, and the model takes at most 8"):
        TextInputs(ports("input_ids"), tokenizer).single(sentence.ids)


@pytest.mark.parametrize("text", ["", "  \n"])
def test_an_empty_sentence_is_refused(tokenizer, text):
    with pytest.raises(InputError, match="empty"):
        tokenizer.encode(text)


@pytest.mark.parametrize(("side", "mask"), [("right", [1, 1, 1, 0, 0]), ("left", [0, 0, 1, 1, 1])])
def test_a_fixed_length_is_padded_and_masked(tmp_path, side, mask):
    tokenizer = Tokenizer(save_tokenizer(tmp_path / "t.json", direction=side, pad_id=1))
    inputs = TextInputs(ports("ids", "attention_mask", "token_type_ids", length=5), tokenizer)
    feed = inputs.single(tokenizer.encode("film").ids)
    assert feed["attention_mask"].tolist() == [mask]
    assert feed["ids"][feed["attention_mask"] == 1].tolist() == [2, WORDS.index("film"), 3]
    assert feed["ids"][feed["attention_mask"] == 0].tolist() == [1, 1]
    assert not feed["token_type_ids"].any()


def test_an_input_of_unknown_meaning_is_not_guessed(tokenizer):
    with pytest.raises(InputError, match="key_padding_mask"):
        TextInputs(ports("input_ids", "key_padding_mask"), tokenizer)


def test_every_pick_has_the_ids_of_its_own_text(tokenizer):
    lists = {"warm": ["kind", "warm", "very mild"], "funny": ["amusing", "odd"], "film": ["films"]}
    words = from_words(tokenizer.encode("Warm, funny film."), lists, tokenizer)
    picks = list(itertools.product(*(range(len(slot.choices)) for slot in words.slots)))
    assert (words.count(), words.count(1), len(picks)) == (18, 6, 18)
    for pick in picks:
        text = "".join(part for part, _ in words.parts(pick))
        assert tuple(words.ids(pick)) == tokenizer.encode(text).ids
    assert words.parts((1, 0, 0)) == (("Kind", "Warm"), (", funny film.", None))


def test_a_list_that_cannot_be_applied_is_reported(tokenizer):
    words = from_words(tokenizer.encode("a warm film"), {"warm film": ["story"]}, tokenizer)
    assert words.count() == 1
    assert "'warm film'" in words.left_out[0]


def test_repeated_ids_count_once():
    assert from_ids([2, 5, 3], [[], [5, 6, 6, 7], []], None).count() == 3


def test_a_synonym_must_stand_in_a_list(tmp_path):
    (tmp_path / "s.json").write_text('{"warm": "kind"}')
    with pytest.raises(InputError, match="list of strings"):
        read_word_lists(tmp_path / "s.json")


def test_neighbours_are_whole_words(tokenizer):
    table = np.arange(len(WORDS), dtype=float)[:, None]
    lists = nearest_words(tokenizer.encode("a amusing zebra ."), 2, table, tokenizer)
    assert lists == {"a": ["and", "the"]}


@pytest.mark.parametrize(("norm", "count"), [("inf", 6), ("2", 5), ("1", 4)])
def test_positions_share_the_radius_of_a_round_ball(norm, count):
    assert sentences_within([np.array([0.6, 0.9]), np.array([0.7])], 1.0, norm) == count
