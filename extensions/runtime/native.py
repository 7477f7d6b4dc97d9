"""Calling C++ kernels that are written against csrc/abi.h, by the names of their fields.

Python passes only a handle for each tensor. The library reads its address, sizes and strides
through torch's stable C functions, so it needs no torch headers and suits every torch.
"""

import contextlib
import ctypes
import functools
import keyword
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.bases.cpp import ABI_VERSION
from kernel_loader.extensions.core.generated import define
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.core.torch_private import (
    HANDLE,
    c_library,
    has_known_handles,
    openmp_function,
    without_dispatch_modes,
    without_function_modes,
    without_transforms,
)

Function = Callable[..., Any]

MAX_DIMS = 4
# For each type of field: its letter for abi.h, its format for struct, and its size in the kernel.
_FIELD_TYPES = {
    "Tensor": ("T", "P", 80),
    "RowTensor": ("R", "P", 80),
    "FlatTensor": ("F", "P", 80),
    "MatrixTensor": ("M", "P", 80),
    "int64_t": ("s", "q", 8),
    "double": ("s", "d", 8),
    "Stream": ("s", "P", 8),
}
_RUNTIME_BYTES = 24
DTYPES = ("float32", "bfloat16", "float16", "bool", "int32", "int64", "float64", "int8", "uint8")
_ACCESSORS = ("dim", "sizes", "strides", "dtype", "data_ptr")
_REARRANGE = b"rearrange"

_threads: list[Callable[[], int]] = [torch.get_num_threads]  # swapped in a forked child
_listeners: dict[int, Function] = {}  # by thread


def _note_fork() -> None:
    _threads[0] = lambda: 1  # unless fork.py could end the pool, waiting for it would hang


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def thread_pool() -> tuple[int, int]:
    """The addresses of torch's two ways into its thread pool; 0 for one that this build lacks."""
    entries = openmp_function("GOMP_parallel"), getattr(c_library(), "torch_parallel_for", None)
    openmp, portable = (address_of(entry) if entry else 0 for entry in entries)
    return openmp, portable


@functools.cache
def _host() -> ctypes.Array[ctypes.c_char]:
    """struct Host of abi.h."""
    with without_function_modes(), without_dispatch_modes(), without_transforms():
        if not has_known_handles():  # a kernel would crash
            reason = f"torch {torch.__version__} has tensors that our kernels cannot read"
            raise RefusalError(Refusal(reason, "upgrade kernel-loader", broken=True))
    library = c_library()
    accessors = [address_of(library[f"aoti_torch_get_{name}"]) for name in _ACCESSORS]
    codes = bytearray(64)
    for code, dtype in enumerate(DTYPES, 1):
        codes[library[f"aoti_torch_dtype_{dtype}"]()] = code
    return ctypes.create_string_buffer(struct.pack("7P64s", *thread_pool(), *accessors, codes))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextlib.contextmanager
def listening(listener: Function) -> Iterator[None]:
    """It gets each kernel that this thread runs to its end, with the values of its fields."""
    try:
        _listeners[thread := threading.get_ident()] = listener
        yield
    finally:
        _listeners.pop(thread, None)


class NativeLibrary:
    """Each kernel of a library is an attribute: a function that takes its fields as keywords."""

    def __init__(self, binary: Any) -> None:
        _host()  # which may refuse
        self._binary = binary

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_") or (found := self._find(name)) is None:
            raise AttributeError(f"the library exports no kernel named {name!r}")
        entry, version, size, declaration = found
        fields, optional = _parse(name, declaration)
        expected = _RUNTIME_BYTES + sum(_FIELD_TYPES[kind][2] for kind in fields.values())
        if (version, size) != (ABI_VERSION, expected):
            raise TypeError(
                f"kernel {name} has interface version {version} and {size} bytes of arguments, "
                f"needs {ABI_VERSION} and {expected}: declare every field inside KL_FIELDS"
            )
        function = vars(self)[name] = _as_function(name, entry, fields, optional)
        return function

    def _find(self, name: str) -> tuple[Function, int, int, str] | None:
        if not hasattr(self._binary, f"kl_{name}"):
            return None
        about = _About.in_dll(self._binary, f"kl_{name}_about")
        entry = self._binary[f"kl_{name}"]
        entry.restype = ctypes.c_char_p
        return entry, about.version, about.size, (about.fields + about.more_fields).decode()


class _About(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("fields", ctypes.c_char_p),
        ("more_fields", ctypes.c_char_p),
    )


def _parse(kernel: str, declaration: str) -> tuple[dict[str, str], set[str]]:
    """The type of each field, and the names of those marked `{}`, which may be left out."""
    fields, optional = {}, set()
    for statement in filter(str.strip, declaration.split(";")):
        kind, _, names = re.sub(r"\w*::", "", statement).strip().partition(" ")
        for spelled in "".join(names.split()).split(","):
            name = spelled.removesuffix("{}")
            usable = name.isidentifier() and not keyword.iskeyword(name) and name[0] != "_"
            if kind not in _FIELD_TYPES or not usable:
                raise TypeError(
                    f"kernel {kernel} has the field {statement.strip()!r}; each must be a name "
                    f"that Python can use, of one of the types {', '.join(_FIELD_TYPES)}"
                )
            fields[name] = kind
            if name != spelled:
                optional.add(name)
    return fields, optional


def _as_function(
    name: str, entry: Function, fields: dict[str, str], optional: set[str]
) -> Function:
    letters = ctypes.create_string_buffer(
        "".join(_FIELD_TYPES[k][0] for k in fields.values()).encode()
    )
    formats = "".join(_FIELD_TYPES[kind][1] for kind in fields.values())
    tensors = [field for field, kind in fields.items() if kind.endswith("Tensor")]
    streams = [field for field, kind in fields.items() if kind == "Stream"]
    given = [field for field in fields if field not in streams]
    defaults = {field: "=None" if field in tensors else "=0" for field in optional}
    required = [field for field in given if field not in optional]
    parameters = ", ".join([*required, *(f + defaults[f] for f in given if f in optional)])
    values = [f"0 if {f} is None else {f}.{HANDLE}" if f in tensors else f for f in fields]
    launch = f"_error = _entry(_pack(_host, _letters, _threads[0](), {', '.join(values)}))"
    body = [launch]
    if streams:
        body = [
            f"with _cuda.device_of(_first_given({', '.join(tensors)})):",
            *(f"    {stream} = _cuda.current_stream().cuda_stream" for stream in streams),
            f"    {launch}",
        ]
    arguments = ", ".join(f"{field!r}: {field}" for field in given)
    body.append(f"if _error: _recover(_error, {{{arguments}}})")
    body.append(f"elif _listeners: _tell({', '.join(fields)})")

    def tell(*values: Any) -> None:
        if listener := _listeners.get(threading.get_ident()):
            listener(function, values)

    def recover(error: bytes, arguments: dict[str, Any]) -> None:
        if error != _REARRANGE:
            raise (MemoryError if error == b"out of memory" else ValueError)(error.decode())
        function(**{field: _arranged(value, fields[field]) for field, value in arguments.items()})

    function: Any = define(
        name,
        parameters,
        body,
        _entry=entry,
        _pack=struct.Struct(f"PPq{formats}").pack,
        _host=ctypes.addressof(_host()),
        _letters=ctypes.addressof(letters),
        _threads=_threads,
        _recover=recover,
        _listeners=_listeners,
        _tell=tell,
        _cuda=torch.cuda,
        _first_given=_first_given,
    )
    function.fields, function.letters = fields, letters  # the second keeps its memory alive
    function.entry, function.formats = entry, formats
    return function  # type: ignore[no-any-return]


def _first_given(*tensors: Tensor | None) -> Tensor | None:
    return next((tensor for tensor in tensors if tensor is not None), None)


def _arranged(value: Any, kind: str) -> Any:
    """In the layout that its field's type promises; a view, if it can be."""
    if value is None or kind not in ("RowTensor", "FlatTensor", "MatrixTensor"):
        return value
    if kind == "MatrixTensor":
        return value.flatten(0, -2) if value.dim() > 2 else value
    if kind == "FlatTensor" or (value.dim() and value.stride(-1) != 1):
        value = value.contiguous()
    return value if value.dim() <= MAX_DIMS else value.flatten(0, -MAX_DIMS)
