"""The manual's plugin that links a vendor's library."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/llvm.md").read_text().partition("## Linking a vendor's library")[2]
REST = """
import sys
from core_sdk.export import export

def doubled(k, w):
    for index in k.parallel(*w.shape):
        w.store(k, index, k.call("vendor.scale", w.inputs[0][index]))

@cc.hookimpl
def strategies():
    return [cc.Strategy("add", "vendor", cc.Schedule("add.vendor", doubled))]

CORE_API = (2, 2)
graph = cc.Graph()
graph.output("y", (x := graph.input("x", (2,))) + x)
target = cc.Target.parse("llvm -device=vendor -num-cores=1", cc.Registry(sys.modules[__name__]))
module = cc.compile(graph, target)
export(graph, target, "out", name="twice", compiler="cc")
print("runs add.vendor" in module.explain(), module.run({"x": [1, 2]})[0])
"""


def test_it_runs_and_exports(tmp_path):
    (tmp_path / "vendor.c").write_text("float vendor_scale(float x) { return 2 * x; }")
    subprocess.run(["cc", "-shared", "-fPIC", "vendor.c", "-o", "libvendor.so"], cwd=tmp_path, check=True)
    script = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] + REST
    environment = os.environ | dict.fromkeys(("LD_LIBRARY_PATH", "LIBRARY_PATH"), str(tmp_path))
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed == "True [2. 4.]\n"
    assert b"libvendor.so" in (tmp_path / "out/libtwice.so").read_bytes()
