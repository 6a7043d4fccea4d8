"""Runs the original file in onnxruntime."""

from onnx_verify.reference.reference import Reference, Run

__all__ = ["Reference", "Run"]
