"""Searches a region for a violation. Nothing here is trusted: `confirm` has the last word."""

from onnx_verify.attack.descent import Attacker, Attempt, Confirm, attack
from onnx_verify.attack.radius import Broken, smallest_broken_radius

__all__ = ["Attacker", "Attempt", "Broken", "Confirm", "attack", "smallest_broken_radius"]
