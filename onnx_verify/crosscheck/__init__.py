"""Holds the graph and its enclosures against the original file in onnxruntime."""

from onnx_verify.crosscheck.agreement import check_centre
from onnx_verify.crosscheck.findings import Crosscheck, LayerCheck
from onnx_verify.crosscheck.full import crosscheck
from onnx_verify.crosscheck.proof import check_proof

__all__ = ["Crosscheck", "LayerCheck", "check_centre", "check_proof", "crosscheck"]
