"""The runtime's LLVM IR, instruction by instruction, as GNU C: one pool of threads serves both.

It reads only what `native/` uses. An index of type i32 picks a field, and any other an element.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

_PRELUDE = """\
#include <stdint.h>
typedef _Bool i1; typedef uint8_t i8; typedef uint32_t i32; typedef uint64_t i64; typedef void *ptr;
#define llvm_umin(a, b) ((a) < (b) ? (a) : (b))
#define llvm_uadd_sat(a, b) ((a) + (b) < (a) ? -1 : (a) + (b))
"""
_TYPE = r"(?:\w+|%\w+|\[[^\]]*\]|\{[^}]*\})"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "udiv": "/", "urem": "%", "and": "&", "or": "|"}
_OPERATORS |= {"shl": "<<", "ashr": ">>", "eq": "==", "ne": "!=", "ult": "<", "uge": ">=", "slt": "<"}
_SIGNED = ("ashr", "slt")
_ORDERS = {"monotonic": "RELAXED", "acquire": "ACQUIRE", "release": "RELEASE", "acq_rel": "ACQ_REL"}
_ORDERS |= {"seq_cst": "SEQ_CST"}
_UPDATES = {"xchg": "exchange_n", "add": "fetch_add", "sub": "fetch_sub"}


def transcribe(module: str) -> str:
    module = re.sub(r";.*", "", module)
    types = re.findall(r"^(%\w+) = type (\{[^}]*\})", module, re.MULTILINE)
    lines = [_PRELUDE, *(f"typedef {_type(fields)} {_type(name)};" for name, fields in types)]
    pattern = r"^(?:declare|define)( internal)? (\w+) @(\w+)\((.*?)\)[ \w]*(?:\{((?s:.*?))\}$)?"
    definitions = []
    for internal, result, name, parameters, body in re.findall(pattern, module, re.MULTILINE):
        declared = (" ".join(map(_value, x.split())) for x in parameters.split(","))
        head = f"{'static ' * bool(internal)}{result} {name}({', '.join(declared) or 'void'})"
        lines.append(f"{head};")
        definitions += [f"{head} {{", *_body(body), "}"] if body else []
    return "\n".join([*lines, *definitions, ""])


def _body(text: str) -> Iterator[str]:
    """Each block ends by setting the `next_` variable of every phi that it may lead to."""
    lines = list(filter(None, map(str.strip, text.splitlines())))
    leaving, block = defaultdict(list), "%entry"
    for name, kind, edges in re.findall(r"(\S+) = phi (\w+) (.*)", text):
        yield f"{kind} next_{_value(name)};"
        for value, source in re.findall(r"\[(\S+), (\S+?)\]", edges):
            leaving[source].append(f"next_{_value(name)} = {_value(value)};")
    for line in lines:
        name, _, instruction = line.rpartition(" = ")
        if line.endswith(":"):
            block = f"%{line[:-1]}"
            yield f"{_value(block)}:;"
        elif instruction.startswith("phi"):
            yield f"__auto_type {_value(name)} = next_{_value(name)};"
        else:
            yield from leaving[block] if line.startswith("br") else ()
            yield f"{f'__auto_type {_value(name)} = ' * bool(name)}{_instruction(instruction)};"


def _instruction(text: str) -> str:
    if call := re.fullmatch(r"call (\w+) (\S+?)\((.*)\)", text):
        result, callee, arguments = call[1], call[2], [x.split() for x in call[3].split(",") if x]
        signature = f"({result} (*)({', '.join(kind for kind, _ in arguments)}))"
        function = f"({signature}{_value(callee)})" if callee.startswith("%") else _value(callee)
        return f"({result}){function}({', '.join(f'({kind}){_value(x)}' for kind, x in arguments)})"
    words = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^\s,]+", text.removeprefix("icmp "))
    match [_type(x) if x[0] in "[{" else _value(x) for x in words]:
        case [op, kind, a, b] if op in _OPERATORS:
            cast = f"(int{kind[1:]}_t)" if op in _SIGNED else f"({kind})"
            result = "i1" if text.startswith("icmp") else kind
            return f"({result})({cast}{a} {_OPERATORS[op]} {cast}{b})"
        case ["zext" | "trunc" | "bitcast" | "ptrtoint", _, value, "to", kind]:
            return f"({kind}){value}"
        case ["select", _, condition, kind, a, _, b]:
            return f"({kind})({condition} ? {a} : {b})"
        case ["getelementptr", kind, _, base, _, first, *rest]:
            path = (f".f{n}" if t == "i32" else f"[{n}]" for t, n in zip(rest[::2], rest[1::2], strict=True))
            return f"(ptr)&(({kind} *){base})[{first}]{''.join(path)}"
        case ["extractvalue", _, whole, field]:
            return f"{whole}.f{field}"
        case ["insertvalue", kind, whole, _, value, field]:
            return f"({{ {kind} x = {whole}; x.f{field} = {value}; x; }})"
        case ["load", "atomic", kind, _, at, order, *_]:
            return f"__atomic_load_n(({kind} *){at}, __ATOMIC_{_ORDERS[order]})"
        case ["load", *kind_words, _, at]:
            return f"*({' '.join(reversed(kind_words))} *){at}"
        case ["store", "atomic", kind, value, _, at, order, *_]:
            return f"__atomic_store_n(({kind} *){at}, {value}, __ATOMIC_{_ORDERS[order]})"
        case ["store", kind, value, _, at]:
            return f"*({kind} *){at} = {value}"
        case ["atomicrmw", op, _, at, kind, value, order]:
            return f"__atomic_{_UPDATES[op]}(({kind} *){at}, {value}, __ATOMIC_{_ORDERS[order]})"
        case ["fence", order]:
            return f"__atomic_thread_fence(__ATOMIC_{_ORDERS[order]})"
        case ["br", "label", target]:
            return f"goto {target}"
        case ["br", _, condition, _, then, _, otherwise]:
            return f"if ({condition}) goto {then}; else goto {otherwise}"
        case ["ret", _, *value_words]:
            return " ".join(["return", *value_words])
    raise NotImplementedError(f"there is no C for `{text}`")


def _type(text: str) -> str:
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", text):
        return f"__typeof__({_type(array[2])}[{array[1]}])"
    if text.startswith("{"):
        fields = re.findall(_TYPE, text[1:-1])
        return f"struct {{ {' '.join(f'{_type(x)} f{n};' for n, x in enumerate(fields))} }}"
    return _value(text)


def _value(word: str) -> str:
    constants = {"null": "0", "false": "0", "true": "1", "poison": "{0}"}
    return constants.get(word, word).replace("%", "v_").replace("@", "").replace(".", "_")
