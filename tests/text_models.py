"""Small tokenizers and text classifiers, built in code."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", ",", "##ing", "##s", "a", "and", "the", "film"),
    *("movie", "story", "warm", "kind", "mild", "cold", "funny", "witty", "odd", "dull", "amus"),
]


def save_tokenizer(path, *, truncation=None, **padding):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    if truncation:
        tokenizer.enable_truncation(truncation)
    if padding:
        tokenizer.enable_padding(**padding)
    tokenizer.save(str(path))
    return path


def save_classifier(path, *, seed=0, classes=2, batch="batch", table=None, extra=None):
    """Embeddings, one attention head, a ReLU layer and the mean over the tokens.

    `extra` is a list of nodes that compute `extra`, which is added to the logits.
    """
    random, width = np.random.default_rng(seed), 4
    weights = {name: random.normal(size=(width, width)) / 2 for name in ("wq", "wk", "wv", "w1")}
    weights["table"] = random.normal(size=(len(WORDS), width)) if table is None else table
    weights["head"] = random.normal(size=(width, classes))
    node = helper.make_node
    nodes = [
        node("Gather", ["table", "input_ids"], ["words"]),
        *(node("MatMul", ["words", f"w{name}"], [name]) for name in "qkv"),
        node("Transpose", ["k"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["q", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["weights"], axis=-1),
        node("MatMul", ["weights", "v"], ["mixed"]),
        node("Add", ["mixed", "words"], ["residual"]),
        node("MatMul", ["residual", "w1"], ["wide"]),
        node("Relu", ["wide"], ["hidden"]),
        node("ReduceMean", ["hidden"], ["pooled"], axes=[1], keepdims=0),
        node("MatMul", ["pooled", "head"], ["plain" if extra else "logits"]),
        *((*extra, node("Add", ["plain", "extra"], ["logits"])) if extra else ()),
    ]
    graph = helper.make_graph(
        nodes,
        "text",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [batch, "tokens"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, classes])],
        [numpy_helper.from_array(np.float32(array), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path
