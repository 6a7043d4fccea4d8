"""Unfolds error symbols into a quadratic form and certifies its minimum."""

from onnx_verify.refine.refiner import Candidate, Refiner

__all__ = ["Candidate", "Refiner"]
