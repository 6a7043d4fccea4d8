"""A classifier fixed on one input, with the class that must hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_verify.api.classifier import Classifier
from onnx_verify.api.samples import Sample
from onnx_verify.arrays import Array
from onnx_verify.crosscheck import check_centre, check_proof
from onnx_verify.errors import InputError
from onnx_verify.graph import Network, specialise
from onnx_verify.options import Options
from onnx_verify.reference import Reference
from onnx_verify.solve import Outcome
from onnx_verify.spec.conditions import Condition
from onnx_verify.spec.regions import Region, Searchable
from onnx_verify.spec.text import token_name


class Subject:
    """Making one compares the graph with onnxruntime, so no verdict rests on a misread model."""

    def __init__(
        self,
        classifier: Classifier,
        sample: Sample,
        options: Options,
        at: str | None = None,
        label: int | str | None = None,
    ) -> None:
        self.classifier, self.sample, self._options = classifier, sample, options
        self.network = network = specialise(classifier.model, sample.feed, at=at)
        check_centre(classifier.model, network, options)
        self.reference = Reference(classifier.model, network, threads=options.threads or 1)
        self.classes = class_names(classifier, network)
        predicted = self.reference.run_feed({}).answer
        assert predicted is not None  # `check_centre` refuses NaN
        self.predicted = predicted
        self.label = predicted if label is None else class_index(label, self.classes, network)
        self.condition = Condition.class_changes(self.label, len(self.classes))

    @property
    def ids(self) -> Array | None:
        """The token id of each row of the perturbed tensor, if that is the word embeddings."""
        lookup = self.network.lookup
        return self.network.feed[lookup.ids].ravel().astype(np.int64) if lookup else None

    def confirm(self, region: Searchable, point: Array) -> Array | None:
        """The point, in the model's type and in the region, if the file gives it another class."""
        snapped = region.snap(point, self.network.dtype)
        if snapped is None or self.reference.run(snapped).answer in (None, self.label):
            return None
        return snapped

    def check(self, region: Region, proof: Outcome) -> tuple[str, ...]:
        """Cross-checks a proof, and gives notes on it."""
        model = self.classifier.model
        return check_proof(model, self.network, region, self.condition, proof, self._options)

    def facts(self, point: Array | None) -> dict[str, Any]:
        """The fields that every `Answer` about this input has; `point` is its counterexample."""
        ids, tokenizer = self.ids, self.classifier.tokenizer
        return {
            "method": self._options.method,
            "label": self.label,
            "label_name": self.classes[self.label],
            "predicted": self.predicted,
            "classes": self.classes,
            "centre": self.network.centre,
            "tokens": None if ids is None else tuple(token_name(int(i), tokenizer) for i in ids),
            "counterexample": None if point is None else self.network.split(point),
            "outputs": None if point is None else self.reference.run(point).outputs,
        }


def class_names(classifier: Classifier, network: Network) -> tuple[str, ...]:
    (count,) = network.graph.shape(network.graph.output)
    if network.labels:
        return tuple(map(str, network.labels))
    names = classifier.class_names if len(classifier.class_names) == count else {}
    return tuple(names.get(str(index), str(index)) for index in range(count))


def class_index(label: int | str, classes: Sequence[str], network: Network) -> int:
    """A number is an index, unless the model itself answers with other numbers."""
    text, count = str(label).strip(), len(classes)
    own_numbers = all(isinstance(each, int) for each in network.labels or [None])
    indices = [*map(str, range(count))]
    if not own_numbers and text in indices and text not in (network.labels or ()):
        return int(text)
    if text in classes:
        return classes.index(text)
    if text.lower() in (lower := [name.lower() for name in classes]):
        return lower.index(text.lower())
    named = ", ".join(classes[:12]) + (", ..." if count > 12 else "")
    if own_numbers:
        raise InputError(f"the label {text} is out of range: the model's labels are {named}")
    names_too = "" if list(classes) == indices else f" ({named})"
    raise InputError(
        f"the label {text} is out of range: the classes are 0 to {count - 1}{names_too}"
    )
