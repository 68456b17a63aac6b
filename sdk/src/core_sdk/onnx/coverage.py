"""Writes the manual's table of operators: `python -m core_sdk.onnx.coverage > docs/operators.md`."""

import textwrap
from collections.abc import Iterable

import onnx

from .model import NEWEST_OPSET, OLDEST_OPSET
from .operators.quantized import Quantized
from .schemas import has_function, schema_of
from .table import OPERATORS

_HEAD = f"""\
# ONNX operators

`python -m core_sdk.onnx.coverage` writes this page. It covers opsets {OLDEST_OPSET} to {NEWEST_OPSET},
and holds for every target. [ONNX models](onnx.md) explains the columns' terms.

- **How:** lowered to the primitive ops, or expanded from the function that ONNX defines it by.
- **Integers:** it works on dequantised tensors without leaving the integers.

| Operator | How | Integers |
|---|---|---|
"""


def _section(title: str, names: Iterable[str]) -> str:
    return f"\n## {title}\n\n{textwrap.fill(', '.join(sorted(names)), 105)}.\n"


def table() -> str:
    rows, missing = [], []
    names = {x.name for x in onnx.defs.get_all_schemas_with_history() if not x.domain}
    for name in sorted(names):
        if not (schema := schema_of("", name, NEWEST_OPSET)):
            continue
        if name in OPERATORS or has_function(schema):
            how = "lowered" if name in OPERATORS else "expanded"
            rows.append(f"| {name} | {how} | {'yes' * (name in Quantized.rules)} |\n")
        else:
            missing.append(name)
    domains = [name.rpartition(".")[::2] for name in OPERATORS if name not in names]
    sections = {
        "Not supported": missing,
        "ONNX Runtime's `com.microsoft` domain": [op for domain, op in domains if domain == "com.microsoft"],
        "ONNX Runtime's additions to the default domain": [op for domain, op in domains if not domain],
    }
    return "".join([_HEAD, *rows, *map(_section, sections, sections.values())])


if __name__ == "__main__":
    print(table(), end="")
