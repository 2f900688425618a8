"""Stands in for NVIDIA's driver where there is none: a kernel's own IR runs on the CPU, one thread after another."""

import ctypes
import functools
import re
import threading

import numpy as np
from jax.interpreters import mlir

from jaxmal.backend import batching, driver, paths
from jaxmal.backend.compiler.gpu_kernel import BLOCK
from jaxmal.backend.machine import address_of
from jaxmal.backend.native import Function

REGISTERS = """
@registers = internal global [3 x i32] zeroinitializer
define internal i32 @tid.x() { %x = load i32, ptr @registers  ret i32 %x }
define internal i32 @ctaid.x() { %x = load i32, ptr getelementptr (i32, ptr @registers, i32 1)  ret i32 %x }
define internal i32 @clock() {
  %x = atomicrmw add ptr getelementptr (i32, ptr @registers, i32 2), i32 65536 monotonic  ret i32 %x
}
"""
ONE_AT_A_TIME = threading.Lock()


@functools.lru_cache(16)
def as_function(text):
    kinds = [each.split()[0] for each in re.search(r"@run\((.*)\)", text)[1].split(", ")]
    text = re.sub(r"declare .*nvvm.*", "", text).replace("llvm.nvvm.read.ptx.sreg.", "")
    loads = [
        f"%p{n} = getelementptr i64, ptr %arguments, i64 {n}  %a{n} = load {kind}, ptr %p{n}"
        for n, kind in enumerate(kinds)
    ]
    launch = [
        "define void @run(ptr %arguments, ptr %thread, ptr %c, ptr %d, ptr %e) {",
        "%both = load i64, ptr %thread  store i64 %both, ptr @registers, align 4",
        *loads,
        f"call void @kernel({', '.join(f'{kind} %a{n}' for n, kind in enumerate(kinds))})  ret void }}",
    ]
    return Function("\n".join([REGISTERS, text.replace("ptx_kernel void @run", "void @kernel"), *launch]))


class Stream:
    def __init__(self, *_):
        pass

    @classmethod
    def of(cls, *_):
        return cls()

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def capacity(self, text):
        return 2 * BLOCK

    def launch(self, text, threads, arguments):
        arguments = np.array(arguments, np.int64)
        with ONE_AT_A_TIME:
            for thread in range(threads):
                registers = np.array([thread % BLOCK, thread // BLOCK], np.int32)
                as_function(text)(address_of(arguments), address_of(registers), 0, 0, 0)

    def wait(self):
        pass


class Address:
    """Stands for an array on the GPU that begins there."""

    def __init__(self, number):
        self.__cuda_array_interface__ = {"data": (number, False)}


def replace_driver(monkeypatch):
    real = driver.device_address
    monkeypatch.setattr(
        driver, "device_address", lambda x: real(x) if type(x) is Address else np.asarray(x).ctypes.data
    )
    monkeypatch.setattr(driver, "require_gpu", lambda _: None)
    monkeypatch.setattr(driver, "pinned", lambda count, _: np.zeros(count))
    monkeypatch.setattr(driver, "Stream", Stream)


def install(monkeypatch):
    """It returns a function that undoes the rest. What `jit` has compiled already keeps its path."""
    for module in batching, paths:
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    replace_driver(monkeypatch)

    def lower(cpu):
        mlir.register_lowering(batching._batch, functools.partial(batching._lowered, cpu=cpu), "cpu")

    lower(False)
    return functools.partial(lower, True)
