"""Writes the manual's table of operators: `python -m core_sdk.onnx.coverage > docs/operators.md`."""

import onnx

from .model import NEWEST_OPSET, OLDEST_OPSET
from .operators.measures import Measures
from .operators.quantized import Quantized
from .operators.ragged import Ragged
from .schemas import has_function, schema_of
from .table import OPERATORS

_RANDOM = {"Bernoulli"}
"""Its function draws random numbers."""

_HEAD = f"""\
# ONNX operators

`python -m core_sdk.onnx.coverage` writes this page. It covers opsets {OLDEST_OPSET} to {NEWEST_OPSET},
and holds for every target. [ONNX models](onnx.md) explains the columns' terms.

- **How:** lowered to the primitive ops, or expanded from the function that ONNX defines it by.
- **Integers:** it works on dequantised tensors without leaving the integers.
- **Ragged:** it takes tensors whose size depends on data, or their sizes, without a compile for each size.

| Operator | How | Integers | Ragged |
|---|---|---|---|
"""


def table() -> str:
    rows, missing = [], []
    names = {x.name for x in onnx.defs.get_all_schemas_with_history() if not x.domain}
    for name in sorted(names):
        if not (schema := schema_of("", name, NEWEST_OPSET)):
            continue
        if name in OPERATORS or (has_function(schema) and name not in _RANDOM):
            ragged = name in Ragged.rules or name in Measures.rules
            marks = " | ".join("yes" * mark for mark in (name in Quantized.rules, ragged))
            rows.append(f"| {name} | {'lowered' if name in OPERATORS else 'expanded'} | {marks} |\n")
        else:
            missing.append(name)
    return f"{_HEAD}{''.join(rows)}\n## Not supported\n\n{', '.join(missing)}.\n"


if __name__ == "__main__":
    print(table(), end="")
