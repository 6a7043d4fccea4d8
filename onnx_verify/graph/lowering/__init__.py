"""One lowering for each ONNX operator that a varying tensor may pass through."""

from onnx_verify.graph.lowering import (
    constants,
    decisions,
    entrywise,
    moves,
    products,
    rows,
    windows,
)

# For constants alone. onnxruntime folds those operators that have no entry, or that return None.
FOLDS = {**moves.table, **constants.table}
LOWERINGS = {
    kind: lowering
    for module in (decisions, entrywise, moves, products, rows, windows)
    for kind, lowering in module.table.items()
}
