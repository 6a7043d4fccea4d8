"""One pass over the text, which reduces each expression as its bracket closes."""

import math
import re
from decimal import Decimal, DecimalException, localcontext
from typing import Any, NamedTuple

from onnx_verify.options import Options
from onnx_verify.spec.vnnlib import terms
from onnx_verify.spec.vnnlib.declarations import Declarations, Tensor, declared_tensor
from onnx_verify.spec.vnnlib.logic import (
    FALSE,
    TRUE,
    Atom,
    Conjunction,
    Proposition,
    all_of,
    any_of,
)
from onnx_verify.spec.vnnlib.source import NUMBER, Malformed, Source, quoted

MAX_NESTING = 10_000

_SPACE = r"(?:\s++|;[^\n]*+)*+"
_WORD = r'[^\s()\[;"]++'
_INDICES = r"\[[^\[\]()]*+\]"
# Nearly all of a large file is limits and declarations, so each of those is a single token.
_TOKEN = re.compile(
    rf"""{_SPACE}(?:
        (?P<limit>(?P<asserted>\(assert\ )?
            \((?P<side>[<>])=\ (?P<variable>[A-Za-z]\w*+(?:{_INDICES})?)\ (?P<number>{NUMBER})\)
            (?(asserted)\)))
      | (?P<constant>\(declare-const\ (?P<name>\w++)\ Real\))
      | (?P<open>\({_SPACE}(?P<operator>{_WORD})?)
      | (?P<close>\))
      | (?P<word>{_WORD}(?:{_SPACE}{_INDICES})?|"[^"\n]*+")
      | (?P<end>\Z)
      | (?P<stray>.)
    )""",
    re.ASCII | re.VERBOSE,
)
_NUMBER = re.compile(NUMBER, re.ASCII)

_COMPARISONS = frozenset([*terms.OPPOSITE, *terms.SMT_SPELLINGS])
_PROPOSITIONS = frozenset(["and", "or", "not", "=>", *_COMPARISONS])
_WITHOUT_EFFECT = frozenset(
    ["set-logic", "set-info", "set-option", "check-sat", "get-model", "exit"]
)
_FILE = ""
_MAY_HOLD = {
    _FILE: {"assert", "declare-const", "declare-network", "vnnlib-version", *_WITHOUT_EFFECT},
    "declare-network": {"declare-input", "declare-output"},
    **dict.fromkeys(["assert", "and", "or", "not", "=>"], _PROPOSITIONS),
    **dict.fromkeys(_COMPARISONS | terms.ARITHMETIC, terms.ARITHMETIC),
}
_UNSUPPORTED = {
    "declare-hidden": "constraints on hidden nodes are not supported",
    "equal-to": "only one network is supported",
    "isomorphic-to": "only one network is supported",
}


class _Open(NamedTuple):
    """An expression whose bracket has not closed yet."""

    operator: str
    position: int
    negated: bool
    operands: list[Any]

    def negates_next(self) -> bool:
        flips = self.operator == "not" or (self.operator == "=>" and not self.operands)
        return self.negated != flips


def parse(source: Source, options: Options) -> tuple[Declarations, Conjunction]:
    """The declarations of a property, and the conjunction of its assertions."""
    parser = _Parser()
    with localcontext(terms.DECIMALS):
        for count, token in enumerate(_TOKEN.finditer(source.text)):
            if not count % 256:
                options.check_deadline()
            try:
                parser.take(token)
            except (Malformed, DecimalException) as error:
                kind = token.lastgroup or 0
                position = parser.stack[-1].position if kind in ("close", "end") else 0
                problem = error if isinstance(error, Malformed) else terms.OUT_OF_RANGE
                raise source.error(position or token.start(kind), problem) from None
    return parser.declarations, all_of(parser.stack[0].operands)


class _Parser:
    def __init__(self) -> None:
        self.declarations = Declarations()
        self.stack = [_Open(_FILE, 0, False, [])]

    def take(self, token: re.Match[str]) -> None:
        kind, parent = token.lastgroup, self.stack[-1]
        if kind == "limit":
            self._check_place("assert" if token["asserted"] else token["side"] + "=")
            parent.operands.append(self._limit(token, parent.negates_next()))
        elif kind == "constant":
            self._check_place("declare-const")
            self.declarations.declare_constant(token["name"], "Real")
        elif kind == "open":
            self._check_place(token["operator"] or "(")
            if len(self.stack) > MAX_NESTING:
                raise Malformed(f"brackets nest more than {MAX_NESTING:,} deep")
            self.stack.append(
                _Open(token["operator"], token.start(kind), parent.negates_next(), [])
            )
        elif kind == "close":
            if parent.operator == _FILE:
                raise Malformed("this `)` closes nothing")
            value = self._reduce(parent)
            self.stack.pop()
            if value is not None:
                self.stack[-1].operands.append(value)
        elif kind == "word":
            parent.operands.append(self._word(token[kind], parent))
        elif kind == "stray":
            raise Malformed(f"unexpected {quoted(token[kind])}")
        elif parent.operator != _FILE:
            raise Malformed(f"`({parent.operator}` is never closed; is the file cut short?")

    def _check_place(self, operator: str) -> None:
        parent = self.stack[-1].operator
        if operator not in _MAY_HOLD.get(parent, ()):
            place = f"inside `{parent}`" if parent else "as a command"
            raise Malformed(_UNSUPPORTED.get(operator, f"{quoted(operator)} cannot stand {place}"))

    def _limit(self, token: re.Match[str], negated: bool) -> Proposition:
        side, name, number = token.group("side", "variable", "number")
        variable, value = self.declarations.number(name), float(number)
        if negated or math.isinf(value) or (not value and Decimal(number)):
            operands: list[terms.Linear] = [{variable: Decimal(1)}, {None: Decimal(number)}]
            return terms.compare(side + "=", operands, negated)
        if variable >= 0:
            return (2 * variable, value) if side == "<" else (2 * variable + 1, -value)
        sign = 1.0 if side == "<" else -1.0
        return Atom(((variable, sign),), -sign * value, False)

    def _word(self, word: str, parent: _Open) -> terms.Linear | Conjunction | str:
        holds = _MAY_HOLD.get(parent.operator)
        if holds is terms.ARITHMETIC:
            if _NUMBER.fullmatch(word):
                return {None: Decimal(word)}
            return {self.declarations.number(word): Decimal(1)}
        if holds is _PROPOSITIONS and word in ("true", "false"):
            return TRUE if (word == "true") != parent.negates_next() else FALSE
        if holds is _PROPOSITIONS or parent.operator == _FILE:
            raise Malformed(f"expected `(` and found {quoted(word)}")
        return word

    def _reduce(self, expression: _Open) -> object:
        operator, _, negated, operands = expression
        if operator in terms.ARITHMETIC:
            return terms.calculate(operator, operands)
        if operator in _COMPARISONS:
            return terms.compare(terms.SMT_SPELLINGS.get(operator, operator), operands, negated)
        if operator in ("and", "or", "=>"):
            if not operands or (operator == "=>" and len(operands) != 2):
                raise Malformed(f"`{operator}` cannot have {len(operands)} operands")
            return all_of(operands) if (operator == "and") != negated else any_of(operands)
        if operator in ("assert", "not"):
            if len(operands) != 1:
                raise Malformed(f"`{operator}` takes one operand, not {len(operands)}")
            return operands[0]
        if operator in ("declare-input", "declare-output"):
            return declared_tensor(operands), operator == "declare-output"
        self._command(operator, operands)
        return None

    def _command(self, command: str, operands: list[Any]) -> None:
        if command == "declare-const":
            if len(operands) != 2:
                raise Malformed("expected a name and a type, as in `(declare-const X_0 Real)`")
            self.declarations.declare_constant(*operands)
        elif command == "declare-network":
            if [type(each) for each in operands] != [str] + [tuple] * (len(operands) - 1):
                raise Malformed("expected the network's name and then its inputs and outputs")
            tensors: list[tuple[Tensor, bool]] = operands[1:]
            self.declarations.declare_network(operands[0], tensors)
        elif command == "vnnlib-version" and not re.fullmatch(r"<2\.\d+>", " ".join(operands)):
            raise Malformed(f"the version must be <2.0>, not {quoted(' '.join(operands))}")
