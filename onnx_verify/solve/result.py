"""What the public verbs return."""

from dataclasses import dataclass, field

from onnx_verify.arrays import Array
from onnx_verify.records import Record
from onnx_verify.solve.query import Verdict


@dataclass(frozen=True, kw_only=True, eq=False)
class Answer(Record):
    """What the answers of `verify`, `robust`, `radius` and `synonyms` share.

    Attributes:
        id: The case's own id, or its row in the data set.
        label: The index of the class that must hold.
        label_name: Its name, if the model names its classes, or else the index as text.
        predicted: The index of the class that onnxruntime gives the unperturbed input.
        counterexample: Tensors by name on which onnxruntime reproduced a violation.
        outputs: The class scores, or for `verify` the flat outputs, at the counterexample.
        region: What was perturbed, in which units, as a line of text.
        tokens: The tokens of a text input, padding included.
        positions: The tokens that were perturbed.
        notes: What else the reader of the answer must know.
        classes: The name of each class. It is not part of the JSON.
        centre: The perturbed tensor before perturbing. It is not part of the JSON.
    """

    id: int | str | None = None
    method: str
    seconds: float = 0.0
    label: int | None = None
    label_name: str | None = None
    predicted: int | None = None
    counterexample: dict[str, Array] | None = field(default=None, repr=False)
    outputs: Array | None = None
    region: str = ""
    tokens: tuple[str, ...] | None = None
    positions: tuple[int, ...] | None = None
    notes: tuple[str, ...] = ()
    classes: tuple[str, ...] = field(default=(), repr=False, metadata={"json": False})
    centre: Array | None = field(default=None, repr=False, metadata={"json": False})


@dataclass(frozen=True, kw_only=True, eq=False)
class Result(Answer):
    """Whether a property holds on a whole region.

    Attributes:
        margin: The lowest proved bound on the distance from a violation. Positive is a proof.
        lower, upper: Flat bounds on the class scores, or on the outputs for `verify`.
        stage: The step that gave the verdict.
        reason: Why the verdict is `unknown` or `timeout`.
        assignment: For `verify`, the counterexample as VNN-LIB prints it. Not part of the JSON.
    """

    verdict: Verdict
    margin: float | None = None
    lower: Array | None = None
    upper: Array | None = None
    stage: str = ""
    reason: str = ""
    assignment: str = field(default="", repr=False, metadata={"json": False})


@dataclass(frozen=True, kw_only=True, eq=False)
class SynonymResult(Result):
    """Whether every synonym sentence keeps the class.

    Attributes:
        sentences: How many sentences the query covers.
        evaluated: How many sentences were run in onnxruntime.
        sentence: The counterexample in pieces, each with the word that it replaced or None.
        left_out: The listed replacements that are not covered, each with the reason.
    """

    sentences: int
    evaluated: int = 0
    sentence: tuple[tuple[str, str | None], ...] | None = None
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class RadiusResult(Answer):
    """The largest proved and the smallest broken radius.

    Attributes:
        attack_radius: The radius of the ball that holds the counterexample.
        words: If asked for, the vocabulary words in the proved ball, by position, nearest first.
        sentences: If asked for, how many sentences those words make within the ball.
    """

    radius: float
    attack_radius: float | None = None
    words: dict[int, tuple[str, ...]] | None = None
    sentences: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionBlock:
    heads: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Inspection(Record):
    """What was recognised in a model.

    Attributes:
        inputs, outputs: Each as a line of text with its name, type and shape.
        perturbed: The tensors that a radius applies to.
        outline: The model from input to output, a line for each part.
        unsupported: A line for each node that cannot be enclosed.
    """

    supported: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    perturbed: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    attention_blocks: tuple[AttentionBlock, ...] = ()
    norm_layers: int = 0
    outline: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
