"""Models that read token ids."""

import numpy as np
import pytest
from onnx_builders import Builder, loaded

from onnx_verify.errors import InputError
from onnx_verify.graph import check_substitutions, specialise

PAD, IDS = 0, [[2, 7, 9, 0]]


def classifier(b, also=lambda b, ids, words: words, indices=lambda b, ids: ids):
    ids = b.input(value=IDS)
    words = b.Gather(b.normal(30, 4), indices(b, ids))
    return b.ReduceSum(b.Tanh(also(b, ids, words)), [1], keepdims=0)


def counted_positions(b, ids, words):
    kept = b.Cast(b.Not(b.Equal(ids, PAD)), to=7)
    return b.Add(words, b.Gather(b.normal(6, 4), b.Mul(b.CumSum(kept, 1), kept)))


def positions_from_shape(b, ids, words):
    return b.Add(words, b.Gather(b.normal(6, 4), b.Range(0, b.Gather(b.Shape(ids), 1), 1)))


def highest_id(b, ids, words):
    return b.Gather(words, b.ArgMax(ids, axis=1, keepdims=0), axis=1)


def second_lookup(b, ids, words):
    return b.Add(words, b.Gather(b.normal(20, 4), ids))


def scaled_if_two_match(b, ids, words):
    """No trial substitutes 8 and 12 together, and yet that sentence is scaled."""
    pair = b.Add(b.Gather(ids, [1], axis=1), b.Gather(ids, [2], axis=1))
    return b.Mul(words, b.Where(b.Equal(pair, 20), 2.0, 1.0))


def check(choices, **parts):
    b = Builder()
    result = classifier(b, **parts)
    check_substitutions(b.load(result), b.agreeing(result, scores=True), choices)


@pytest.mark.parametrize("also", [counted_positions, positions_from_shape])
def test_ordinary_synonyms_leave_masks_and_positions_alone(also):
    assert check({1: [8, 11, 12], 2: [5]}, also=also) is None


@pytest.mark.parametrize(
    ("also", "choices"),
    [
        (counted_positions, {1: [8, PAD]}),
        (highest_id, {1: [11]}),
        (second_lookup, {1: [8]}),
        (scaled_if_two_match, {1: [8, 3], 2: [5, 12]}),
    ],
)
def test_a_substitution_that_changes_something_folded_is_refused(also, choices):
    with pytest.raises(InputError, match="besides the word embeddings"):
        check(choices, also=also)


def test_ids_must_reach_the_lookup_unchanged():
    def rare_words_are_unknown(b, ids):
        return b.Where(b.Greater(ids, 19), 1, ids)

    check({1: [8, 19]}, indices=rare_words_are_unknown)
    with pytest.raises(InputError, match="by its own id"):
        check({1: [8, 20]}, indices=rare_words_are_unknown)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1] * 9], "9 tokens, but the model takes at most 6"), ([[1, 30]], "the id 30")],
)
def test_sentences_that_do_not_fit(ids, message):
    b = Builder()
    proto = b.proto(classifier(b, positions_from_shape))
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "tokens"
    with pytest.raises(InputError, match=message):
        specialise(loaded(proto), {"x0": ids})


def test_the_outline_groups_a_block():
    b = Builder()

    def block(b, ids, x):
        normed = b.LayerNormalization(x, b.normal(4))
        x = b.Add(x, b.ms_Attention(normed, b.normal(4, 12), b.normal(12), num_heads=2))
        wide = b.Relu(b.MatMul(b.LayerNormalization(x, b.normal(4)), b.normal(4, 8)))
        return b.Add(x, b.MatMul(wide, b.normal(8, 4)))

    layers = b.agreeing(classifier(b, block), scores=True).layers
    assert [(layer.block, layer.text) for layer in layers] == [
        (0, "embedding of 30 tokens, width 4"),
        (1, "layer norm"),
        (1, "attention with 2 heads"),
        (1, "layer norm"),
        (1, "feed-forward 4 → 8 → 4, relu"),
        (0, "tanh"),
        (0, "sum of 4 entries"),
    ]


def test_a_network_does_not_depend_on_earlier_queries():
    b = Builder()
    model = b.load(classifier(b, counted_positions))
    first = specialise(model, b.feed)
    specialise(model, {"x0": [[0, 0, 3, 4]]})
    again = specialise(model, b.feed)
    np.testing.assert_array_equal(*(n.graph.evaluate(n.centre[None]) for n in (first, again)))
