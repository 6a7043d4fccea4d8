"""Why an operator is not supported, and what would work instead."""

_INSTEAD = {
    "quantised arithmetic rounds its values; use the float model that it was quantised from": (
        "Quantiz",
        "Integer",
        "QLinear",
        "QAttention",
        "QGemm",
        "QOrdered",
        "NBits",
    ),
    "trees are step functions; use a linear or neural model": ("TreeEnsemble",),
    "it is random; export the model in evaluation mode": ("Random", "Bernoulli", "Multinomial"),
    "its result jumps as the input moves; use a continuous operator such as Tanh or Softmax": (
        "Ceil",
        "Equal",
        "Floor",
        "Hardmax",
        "Mod",
        "NonZero",
        "OneHot",
        "Round",
        "Sign",
        "TopK",
        "Unique",
    ),
}
_OTHERWISE = (
    "this operator has no enclosure; rebuild it from supported operators, "
    "or perturb a tensor after it with --at"
)


def refusal(kind: str) -> str:
    return next(
        (why for why, parts in _INSTEAD.items() if any(p in kind for p in parts)), _OTHERWISE
    )


def is_random(kind: str) -> bool:
    return kind.startswith(("Random", "Bernoulli", "Multinomial"))
