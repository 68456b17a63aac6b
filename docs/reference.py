"""Writes reference.md from the docstrings. `make docs` runs it."""

import ast
import inspect
import textwrap
from pathlib import Path

import core_compiler as cc
from core_compiler import ir, ops
from core_plugin_llvm import Emitter, LlvmCodegen, Toolchain
from core_sdk import cfamily, driver

PAGE = Path(__file__).with_suffix(".md")
HEAD = """\
# Reference for back-end authors

`make docs` writes this page from the docstrings. [The hooks](hooks.md) say how the parts fit together.
A constructor's arguments are mostly attributes too, as `Load.buffer`, `Load.index` and `Load.mask` are.
"""


def family(base):
    """A class of the loop IR and its public subclasses."""
    members = (getattr(ir, name) for name in sorted(ir.__all__))
    return [base, *(x for x in members if isinstance(x, type) and issubclass(x, base) and x is not base)]


SECTIONS = {
    "Expressions": ("ir", family(ir.Expr)),
    "Statements": ("ir", family(ir.Stmt)),
    "Kernels and their memory": ("ir", [ir.Kernel, ir.Tensor, ir.Buffer]),
    "Building loops": ("ir", [ir.Builder]),
    "What a schedule is given": ("cc", [cc.Workload, cc.Compute, cc.Reduction, cc.Procedure]),
    "Windows": ("ops", [ops.Window]),
    "The machine": ("cc", [cc.Machine]),
    "Plans": ("cc", [cc.Program, cc.Plan, cc.Step, cc.Ref, cc.TensorSpec, cc.Artifact]),
    "Code generators and devices": ("cc", [cc.Codegen, cc.Device, cc.Executable]),
    "C and its relatives": ("cfamily", [cfamily.Dialect, cfamily.Parameter, cfamily.CDialect]),
    "Devices behind a driver": ("driver", [driver.Device, driver.Call, driver.Argument, driver.Codegen]),
    "LLVM": ("core_plugin_llvm", [Toolchain, LlvmCodegen, Emitter]),
}


def members(kind, definition):
    """The declaration and the docstring of each public field and method. Bare overrides are left out."""
    inherited = {name for base in kind.__mro__[1:] for name in vars(base)} - {"__init__"}
    for name, code, text in declared(definition.body, definition.name):
        if (name[0] != "_" or name == "__init__") and (text or name not in inherited):
            yield code, text


def declared(body, owner):
    for node, following in zip(body, [*body[1:], None], strict=True):
        text = isinstance(following, ast.Expr) and getattr(following.value, "value", None)
        match node:
            case ast.FunctionDef(name=name):
                yield name, signature(node, owner), ast.get_docstring(node)
                if name == "__init__":
                    yield from declared(node.body, None)
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]) if owner:
                code = ast.unparse(node)
                yield name, code if len(code) < 100 and "field(" not in code else code.split(" = ")[0], text
            case ast.AnnAssign(target=ast.Attribute(attr=name), annotation=annotation):
                yield name, f"{name}: {ast.unparse(annotation)}", text


def signature(function, owner):
    result = function.returns and ast.unparse(function.returns)
    if any("property" in ast.unparse(x) for x in function.decorator_list):
        return f"{function.name}: {result}"
    arguments = ast.unparse(function.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    return (
        f"{owner}({arguments})"
        if function.name == "__init__"
        else f"{function.name}({arguments}) -> {result}"
    )


def described(prefix, kind):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    yield f"### `{prefix}.{kind.__name__}`"
    if bases := [x.__name__ for x in kind.__bases__ if x.__module__.startswith("core_")]:
        yield f"Extends `{'`, `'.join(bases)}`."
    if text := ast.get_docstring(definition):
        yield text
    rows = (f"- `{code}`{f'<br>{flowed(text)}' if text else ''}" for code, text in members(kind, definition))
    if listed := "\n".join(rows):
        yield listed


def operations():
    rules = inspect.getdoc(inspect.getmodule(ir.perform)).partition("\n\n")[2]
    others = [*(name for name in ir.OPERATIONS if name not in ir.MATH_FUNCTIONS), "cast", "bitcast"]
    return [
        "### The operations of `ir.Apply`",
        rules,
        f"- Functions of one float, named as in C: `{'`, `'.join(ir.MATH_FUNCTIONS)}`\n"
        f"- The rest: `{'`, `'.join(others)}`",
    ]


def flowed(text):
    return " ".join(text.split())


def page():
    links = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS)
    parts = [HEAD.strip(), links]
    for title, (prefix, kinds) in SECTIONS.items():
        parts += [f"## {title}", *(part for kind in kinds for part in described(prefix, kind))]
        parts += operations() if ir.Apply in kinds else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
