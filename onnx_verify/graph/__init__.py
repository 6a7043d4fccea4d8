"""ONNX file to IR: load, inline, fold, lower, match patterns."""

from onnx_verify.graph.feeds import Lookup
from onnx_verify.graph.model import Model, TensorInfo, load_model
from onnx_verify.graph.network import Network, specialise
from onnx_verify.graph.operators import supported_operators
from onnx_verify.graph.steps import OPSETS
from onnx_verify.graph.substitution import check_substitutions
from onnx_verify.graph.summary import Layer

__all__ = [
    "OPSETS",
    "Layer",
    "Lookup",
    "Model",
    "Network",
    "TensorInfo",
    "check_substitutions",
    "load_model",
    "specialise",
    "supported_operators",
]
