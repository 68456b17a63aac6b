"""`python wasi.py PROGRAM ARGUMENT...` runs a WASI program, with this folder and these pipes."""

import sys

import wasmtime


def main() -> int | str:
    engine, wasi = wasmtime.Engine(), wasmtime.WasiConfig()
    wasi.argv = sys.argv[1:]
    wasi.inherit_stdin()
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    wasi.preopen_dir(".", ".")
    store, linker = wasmtime.Store(engine), wasmtime.Linker(engine)
    store.set_wasi(wasi)
    linker.define_wasi()
    try:
        start = linker.instantiate(store, wasmtime.Module.from_file(engine, sys.argv[1])).exports(store)[
            "_start"
        ]
        assert isinstance(start, wasmtime.Func)
        start(store)
    except wasmtime.ExitTrap as ending:
        return ending.code
    except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
        return f"wasmtime stopped it: {error}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
