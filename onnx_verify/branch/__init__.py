"""Branch and bound on a box, for graphs without attention, softmax or normalisation."""

from onnx_verify.branch.lowering import supports
from onnx_verify.branch.strategy import Finding, Progress, search

__all__ = ["Finding", "Progress", "search", "supports"]
