"""Holds the graph that was read from a file against the file itself in onnxruntime."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from onnx_verify.arrays import Array
from onnx_verify.crosscheck.rounding import rounding_noise
from onnx_verify.crosscheck.widened import run_widened
from onnx_verify.errors import InputError, SoundnessAlarm
from onnx_verify.graph import Model, Network
from onnx_verify.options import Options
from onnx_verify.reference import Reference, Run

_LAST_DIGITS = 8
_NEARBY = 4  # rounding that was seen at one point may be this much larger at the others


class Agreement:
    """Collects the differences at some points, and then tells rounding from a misreading.

    A difference is rounding if it is in the last digits, or if disturbing the float64 graph by the
    model's machine epsilon moves the value as far, or if the file itself moves as far when it is
    run in float64. Each test costs more than the one before, and runs only when needed.

    Attributes:
        outputs: What onnxruntime gave at each point.
        overflows: The points at which onnxruntime or the graph gave NaN or an infinity.
    """

    def __init__(self, model: Model, network: Network, options: Options, inner: bool) -> None:
        self._model, self._network = model, network
        self._reference = Reference(model, network, threads=options.threads or 1)
        nodes = network.graph.nodes[:-1] if inner else []
        self._names = {value: node.tensor for value, node in enumerate(nodes, 1) if node.tensor}
        # Attributes and matched constants have float32's precision even in a float64 model.
        self._type = np.finfo(np.float16 if network.rounding > 1e-4 else np.float32)
        self._points: list[Array | None] = []
        self._differences: list[Array] = []
        self._noise = np.zeros(network.graph.output + 1)
        self.outputs: list[Array] = []
        self.overflows = 0

    @property
    def differences(self) -> Array:
        """`[points, values]`: the largest difference in each value; zero if not compared."""
        return np.array(self._differences)

    def add(self, points: Array | None) -> Array:
        """Compares a batch, or with None the model's real inputs. Gives the graph's outputs."""
        values = self._network.graph.trace(self._network.centre[None] if points is None else points)
        for row, point in enumerate([None] if points is None else points):
            run = self._run(point)
            differences = np.zeros(len(values))
            for value, theirs in self._by_value(run.outputs, run.tensors).items():
                ours = values[value][row].ravel()
                if not np.isfinite(theirs).all() or not np.isfinite(ours).all():
                    self.overflows += 1
                    break
                differences[value] = np.abs(ours - theirs).max(initial=0)
                last_digits = _LAST_DIGITS * self._type.eps * np.abs(ours).max(initial=0)
                self._noise[value] = max(self._noise[value], last_digits)
            self._points.append(point)
            self._differences.append(differences)
            self.outputs.append(run.outputs)
        return values[-1]

    def mismatches(self) -> Array:
        """`[points, values]`: the differences that rounding does not explain, or zero."""
        differences = self.differences
        tried: set[tuple[object, int]] = set()
        for value, column in enumerate(differences.T):
            worst = int(column.argmax())
            for measure in (self._graph_noise, self._file_noise):
                if column[worst] > self._noise[value] and (measure, worst) not in tried:
                    if measure == self._file_noise and value == self._network.graph.output:
                        self._refuse_erased_scores()
                    tried.add((measure, worst))
                    self._noise = np.fmax(self._noise, measure(self._points[worst]))
            if column[worst] > self._noise[value]:
                break  # later values inherit the fault
        return np.where(differences > self._noise, differences, 0)

    def require(self) -> float:
        """The largest difference in an output. Raises `SoundnessAlarm` unless it is rounding."""
        if (mismatch := self.mismatches().max()) > 0:
            raise SoundnessAlarm(
                f"the model was not read as onnxruntime runs it: an output differs by "
                f"{mismatch:.3g}, and rounding explains {self._noise[-1]:.3g}"
            )
        return float(self.differences[:, -1].max())

    def _refuse_erased_scores(self) -> None:
        """This is rounding too, but of a kind that makes the file another function."""
        if self._network.absorbing:
            raise InputError(
                f"{self._network.absorbing}: a row has every key masked, so rounding erases its "
                "scores, and it reaches the output; mask with Where, or leave each row one key"
            )

    def _run(self, point: Array | None) -> Run:
        names = list(self._names.values())
        if point is None:
            return self._reference.run_feed({}, names)
        return self._reference.run(point, names)

    def _by_value(self, outputs: Array, tensors: Mapping[str, Array]) -> dict[int, Array]:
        inner = {value: np.ravel(tensors[name]) for value, name in self._names.items()}
        return {**inner, self._network.graph.output: outputs}

    def _graph_noise(self, point: Array | None) -> Array:
        network, (epsilon, tiny) = self._network, (self._type.eps, self._type.tiny)
        point = network.centre if point is None else point
        return rounding_noise(network.graph, point, float(epsilon), float(tiny))

    def _file_noise(self, point: Array | None) -> Array:
        network, run = self._network, self._run(point)
        given = {**network.feed, **({} if point is None else network.split(point))}
        names = [*self._names.values(), *(part.tensor for part in network.readouts)]
        noise, narrow = np.zeros(len(self._noise)), self._by_value(run.outputs, run.tensors)
        with suppress(InputError), np.errstate(all="ignore"):
            tensors = run_widened(self._model, given, names)
            outputs = np.concatenate([part.read(tensors[part.tensor]) for part in network.readouts])
            for value, wide in self._by_value(outputs, tensors).items():
                noise[value] = np.abs(narrow[value] - wide).max(initial=0)
        noise[np.isnan(noise)] = np.inf
        return self._graph_noise(point) + _NEARBY * noise


def check_centre(model: Model, network: Network, options: Options) -> float:
    """The largest difference between the graph's outputs and onnxruntime's, on the real inputs.

    Raises `SoundnessAlarm` if that is more than rounding.
    """
    agreement = Agreement(model, network, options, inner=False)
    agreement.add(None)
    if not np.isfinite(agreement.outputs).all():
        raise InputError("the model's output on this input is NaN or infinite in onnxruntime")
    if agreement.overflows:
        raise InputError("the model's output on this input is NaN or infinite in float64")
    return agreement.require()
