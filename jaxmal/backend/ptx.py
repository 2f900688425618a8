"""From LLVM IR to PTX, which NVIDIA's driver turns into machine code for the GPU at hand."""

import functools
import re
from pathlib import Path

import llvmlite.binding as llvm

from jaxmal.backend.compiler.instructions import UnsupportedError

# The oldest GPU that CUDA 13 takes, and the first PTX that allows over 4 kB of parameters.
_TRIPLE, _GPU, _FEATURES = "nvptx64-nvidia-cuda", "sm_75", "+ptx81"
_IN_LIBM = re.compile(r"@(?!llvm\.|run\()(\w+)\(")


@functools.lru_cache(128)
def as_ptx(text: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(_GPU, _FEATURES, opt=2)
    context = llvm.create_context()
    module = llvm.parse_assembly(_IN_LIBM.sub(r"@__nv_\1(", text), context)
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    module.verify()
    if _IN_LIBM.search(text):
        library = llvm.parse_bitcode(_libdevice(), context)
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in module.functions:
            if not function.is_declaration and function.name != "run":
                function.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


@functools.cache
def _libdevice() -> bytes:
    """NVIDIA's libm."""
    from cuda.pathfinder import BitcodeLibNotFoundError, find_bitcode_lib  # Of the `cuda` extra.

    try:
        return Path(find_bitcode_lib("device")).read_bytes()
    except BitcodeLibNotFoundError:
        raise UnsupportedError("it needs NVIDIA's libdevice, which is not installed") from None
