"""The step from Python into a kernel: a built-in function, which is staged code so that it needs no C compiler.

Reading addresses, packing them and calling through ctypes costs as much as a small kernel, and several times more
between autograd's steps, when none of that code is in cache.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from fusewright.core import internals, machine_code
from fusewright.core.frames import address_of
from fusewright.core.staging.functions import Argument, Code, Module
from fusewright.core.staging.pointers import Pointer
from fusewright.core.staging.values import Staged

_NAME = "fusewright_launch"
_METH_FASTCALL = 0x80
_TYPE_WORD = object.__basicsize__ // 8 - 1  # of a Python object


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_definitions: list[_MethodDefinition] = []  # built-in functions point into them


def launcher(kernel: int, frame: bytes) -> Callable[..., None]:
    """`launch(*bases)` calls the kernel at that address without the GIL. Each base is a tensor, or an address."""
    return _new_builtin(_definition(), struct.pack("Pq", kernel, len(frame) // 8) + frame, None)


@functools.cache
def _definition() -> int:
    module = Module()
    with module.define(_NAME, [int, torch.int64, int]) as (code, (packed, bases, count)):
        header = Pointer.at(_call(code, "PyBytes_AsString", packed), torch.int64)
        kernel, size, fixed = header[0], header[1], header + 2
        frame = code.array(torch.int64, size + count)
        frame.copy_from(fixed, size)
        with code.loop(0, count) as i:
            _find_address(code, bases[i], frame + size + i)
        thread = _call(code, "PyEval_SaveThread")
        code.call(kernel, frame)
        _call(code, "PyEval_RestoreThread", thread)
        _call(code, "Py_IncRef", id(None))
        code.leave(id(None))
    (address,) = machine_code.load(module.compile([_NAME]), _NAME)
    _definitions.append(_MethodDefinition(b"launch", address, _METH_FASTCALL, None))
    return ctypes.addressof(_definitions[-1])


def _find_address(code: Code, base: Staged, address: Pointer) -> None:
    def of_tensor() -> None:
        # Kernels write only to fresh memory. An address to write to would part a compiled module's weight from the
        # original whose memory it shares.
        handle, offset, address[0] = base + internals.TENSOR_HANDLE_OFFSET, code.words([0]), 0
        _call(code, "torch_get_const_data_ptr", handle, address)
        _call(code, "aoti_torch_get_storage_offset", handle, offset)
        may_be_freed = address[0].view(torch.uint64) <= (offset[0] * 8).view(torch.uint64)  # it is the bare offset
        code.branch(may_be_freed, ask_python, likely=False)

    def ask_python() -> None:
        answer = _call(code, "PyObject_CallOneArg", id(address_of), base)
        code.branch(answer == 0, lambda: code.leave(0), lambda: _call(code, "Py_DecRef", answer))

    is_integer = Pointer.at(base, torch.int64)[_TYPE_WORD] == id(int)
    code.branch(is_integer, lambda: address.store(_call(code, "PyLong_AsVoidPtr", base)), of_tensor)


def _call(code: Code, name: str, *arguments: Argument) -> Staged:
    """A function of Python's or torch's C interface. Where torch's is missing, plans pass addresses."""
    found = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value if name[0] == "P" else internals.c_function(name)
    return code.call(code.constant(found or 1), *arguments)
