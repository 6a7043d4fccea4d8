"""ONNX file to IR: load, inline, fold, lower, match patterns."""

from onnx_verify.graph.feeds import Lookup
from onnx_verify.graph.model import Model, TensorInfo, load_model
from onnx_verify.graph.network import Network, specialise
from onnx_verify.graph.summary import Layer

__all__ = ["Layer", "Lookup", "Model", "Network", "TensorInfo", "load_model", "specialise"]
