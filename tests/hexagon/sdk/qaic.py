"""Stands in for Qualcomm's IDL compiler, for an interface whose parameters are all sequences of octets."""

import re
import sys
from pathlib import Path

text = Path(sys.argv[-1]).read_text()
name = re.search(r"interface (\w+) : remote_handle64", text)[1]
opening, closing = (
    f"int {name}_open(const char *uri, remote_handle64 *h)",
    f"int {name}_close(remote_handle64 h)",
)
uri = f"file:///lib{name}_skel.so?{name}_skel_handle_invoke&_modver=1.0"
header = ['#include "remote.h"', f'#define {name}_URI "{uri}"', f"{opening};", f"{closing};"]
stub = [
    f"{opening} {{ return remote_handle64_open(uri, h); }}",
    f"{closing} {{ return remote_handle64_close(h); }}",
]
calls = [f'{name}_open("", h)', f"{name}_close(*h)"]
for method, listed in re.findall(r"AEEResult (\w+)\((.*)\);", text):
    params = [re.fullmatch(r"(in|rout) sequence<octet> (\w+)", x).groups() for x in listed.split(", ")]
    declared = "".join(f", {'const ' * (way == 'in')}unsigned char *{x}, int {x}Len" for way, x in params)
    signature, ins = f"AEEResult {name}_{method}(remote_handle64 h{declared})", listed.count("in seq")
    buffers = ", ".join(f"{{(void *){x}, {x}Len}}" for _, x in params)
    arguments = f"h, {len(calls)}, {ins}, {len(params) - ins}, (remote_buffer[]){{{buffers}}}"
    header.append(f"{signature};")
    stub.append(f"{signature} {{ return invoke({arguments}); }}")
    calls.append(f"{name}_{method}(*h{''.join(f', b[{n}].data, b[{n}].size' for n in range(len(params)))})")
cases = [f"if (method == {n}) return {call};" for n, call in enumerate(calls)]
skel = ["int skel_invoke(remote_handle64 *h, int method, remote_buffer *b) {", *cases, "return 1; }"]
Path(f"{name}.h").write_text("\n".join(header))
for part, lines in (("stub", stub), ("skel", skel)):
    Path(f"{name}_{part}.c").write_text("\n".join([f'#include "{name}.h"', *lines]))
