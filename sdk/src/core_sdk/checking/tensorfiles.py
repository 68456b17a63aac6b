"""Arrays in files: NumPy's .npy and .npz, safetensors, and ONNX's .pb."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

import core_compiler as cc
from core_compiler import Array

_SINGLE, _NAMED = (".npy", ".pb"), (".npz", ".safetensors")


def format_of(path: Path, count: int = 1) -> str:
    """The file's suffix, which must be of a format that can hold `count` arrays."""
    suffix, known = path.suffix.lower(), _NAMED + _SINGLE * (count == 1)
    if suffix not in known:
        holds = "an array" if count == 1 else f"{count} arrays"
        raise cc.FileError(f"{path} cannot hold {holds}; use one of {', '.join(known)}")
    return suffix


def read(path: Path) -> dict[str, Array]:
    """A file's arrays by name. One that has no name is under ""."""
    suffix = format_of(path)
    try:
        with path.open("rb") as file:
            return _read(file, suffix)
    except OSError as error:
        raise cc.FileError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # each library has errors of its own for a damaged file
        raise cc.FileError(f"{path} is not a whole {suffix} file of numbers ({error})") from None


def _read(file: IO[bytes], suffix: str) -> dict[str, Array]:
    if suffix == ".npy":
        return {"": np.lib.format.read_array(file)}
    if suffix == ".npz":
        return dict(np.lib.npyio.NpzFile(file))
    if suffix == ".safetensors":
        from safetensors.numpy import load_file

        return load_file(file.name)
    import onnx

    tensor = onnx.load_tensor(file)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return {tensor.name: onnx.numpy_helper.to_array(tensor)}


def gather(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """A model's inputs, from arguments that are each FILE or NAME=FILE.

    A lone array that is not named after an input goes to the first input that is still without one.
    """
    inputs: dict[str, Array] = {}
    loose = []
    for argument in arguments:
        name = max((x for x in names if argument.startswith(f"{x}=")), key=len, default=None)
        if name is None and "=" in argument and not Path(argument).exists():
            stranger = argument.partition("=")[0]
            raise cc.InputError(f"the model has no input {stranger!r}. {cc.suggest(stranger, names)}")
        path = Path(argument if name is None else argument[len(name) + 1 :])
        arrays = read(path)
        if name is not None:
            if len(arrays) != 1 and name not in arrays:
                raise cc.InputError(f"{path} has no array {name!r}. {cc.suggest(name, arrays)}")
            arrays = {name: arrays[name if name in arrays else next(iter(arrays))]}
        elif len(arrays) == 1 and arrays.keys().isdisjoint(names):
            if len(names) == 1 or format_of(path) in _SINGLE:
                loose.append(arrays.popitem()[1])
        if twice := inputs.keys() & arrays.keys():
            raise cc.InputError(f"the input {min(twice)!r} is given twice")
        inputs |= arrays
    waiting = [name for name in names if name not in inputs]
    if len(loose) > len(waiting):
        raise cc.InputError(f"more arrays were given than the model has inputs: {list(names)}")
    return inputs | dict(zip(waiting, loose, strict=False))


def named(specs: Sequence[cc.TensorSpec], results: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """A run's arrays. Those of a sequence are NAME.0, NAME.1, ...; an absent optional has none."""
    for spec, result in zip(specs, results, strict=True):
        if isinstance(result, list):
            yield from ((f"{spec.name}.{n}", part) for n, part in enumerate(result))
        elif result is not None:
            yield spec.name, result


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """NumPy's formats have no bfloat16, so they get it as float32."""
    suffix = format_of(path, len(arrays))
    with cc.replacing(path) as file:
        if suffix == ".safetensors":
            from safetensors.numpy import save

            file.write(save(dict(arrays)))
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        _write_npy(member, array)
        elif suffix == ".npy":
            _write_npy(file, *arrays.values())
        else:
            from onnx.numpy_helper import from_array

            ((name, array),) = arrays.items()
            file.write(from_array(array, name).SerializeToString())


def _write_npy(file: IO[bytes], array: Array) -> None:
    np.save(file, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
