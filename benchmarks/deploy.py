"""What deployment costs: an exported model against `Module.run`, and a remote call against a local one.

    python benchmarks/deploy.py [--model resnet50] [--remote URL ...]

Without `--remote` it starts the tests' ssh server on loopback.
"""

import argparse
import ctypes
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
from common import race, relative_error
from models import MODELS

import core_compiler as cc
from core_sdk.export import export

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import ssh_server


def exported_against_module(model, folder):
    inputs = model.inputs()
    shapes = {name: x.shape for name, x in inputs.items()}
    module = cc.compile(model.path, "llvm", shapes=shapes)
    expected = module.run(inputs)
    export(model.path, "llvm", folder, name="net", shapes=shapes)

    library, handle = ctypes.CDLL(str(folder / "libnet.so")), ctypes.c_void_p()
    library.net_open.restype = library.net_run.restype = ctypes.c_char_p
    data = np.fromfile(folder / "net.weights", np.uint8)
    weights = cc.aligned_empty(data.size)
    weights[:] = data
    address, size = ctypes.c_void_p(weights.ctypes.data), ctypes.c_size_t(data.size)
    assert not library.net_open(ctypes.byref(handle), address, size, module.target.machine.cores)
    arguments, outputs = module.arguments(inputs), [np.empty_like(y) for y in expected]
    pointers = [(ctypes.c_void_p * len(xs))(*(x.ctypes.data for x in xs)) for xs in (arguments, outputs)]
    assert not library.net_run(handle, *pointers)
    assert max(map(relative_error, outputs, expected)) < 1e-6

    times = race({"module": lambda: module.run(inputs), "export": lambda: library.net_run(handle, *pointers)})
    library.net_close(handle)
    print(f"| Module.run | {times['module'] * 1e3:.2f} ms | |")
    print(f"| exported | {times['export'] * 1e3:.2f} ms | {times['export'] / times['module']:.3f}x |")


def remote_against_local(urls):
    graph, inputs = cc.Graph(), {"x": np.arange(16, dtype=np.float32)}
    graph.output("y", graph.input("x", (16,)) + 1.0)
    modules = {url: cc.compile(graph, "llvm", remote=url) for url in (None, *urls)}
    for module in modules.values():
        np.testing.assert_array_equal(module.run(inputs)[0], inputs["x"] + 1)
    times = race({url: lambda module=module: module.run(inputs) for url, module in modules.items()})
    for url, seconds in times.items():
        name = url.partition("?")[0] if url else "in process"
        print(f"| 16 additions, {name} | {seconds * 1e6:.1f} us | +{(seconds - times[None]) * 1e6:.1f} us |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", choices=MODELS)
    parser.add_argument("--remote", action="append")
    args = parser.parse_args()
    print("| Call | Median | Against the first |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        exported_against_module(MODELS[args.model], Path(folder))
        if args.remote:
            remote_against_local(args.remote)
        else:
            with ssh_server(Path(folder)) as config:
                remote_against_local(["local://", f"ssh://board?{urlencode({'config': config})}"])


if __name__ == "__main__":
    main()
