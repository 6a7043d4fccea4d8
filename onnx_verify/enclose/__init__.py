"""One rule for each IR operation and method, and the propagator."""

from onnx_verify.enclose.domain import Domain
from onnx_verify.enclose.propagate import Observer, propagate

__all__ = ["Domain", "Observer", "propagate"]
