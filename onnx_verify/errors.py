"""The exception types."""

from collections.abc import Sequence


class OnnxVerifyError(Exception):
    """Base of everything that this package raises on purpose."""


class InputError(OnnxVerifyError):
    """A file, argument or option is wrong. The message is one line and names the cause."""


class UnsupportedModelError(InputError):
    """The model holds nodes that cannot be enclosed. `problems` has one line for each."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = tuple(problems)

    def __str__(self) -> str:
        others = len(self.problems) - 1
        return self.problems[0] + (f" ({others} more; `inspect` lists them)" if others else "")


class SoundnessAlarm(OnnxVerifyError):
    """onnxruntime disagrees with what was computed, so no verdict may be given."""


class OutOfTime(OnnxVerifyError):
    """The deadline passed. Queries turn this into the verdict `timeout`."""


class NoBound(OnnxVerifyError):
    """No finite enclosure was found. Queries turn this into the verdict `unknown`."""


class OverBudget(NoBound):
    """The next step would need more memory than the budget allows."""
