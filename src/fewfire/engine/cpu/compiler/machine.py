"""Optimises LLVM IR for a processor, and loads the machine code."""

import functools
import os
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        return 16 if "+avx512f" in self.features.split(",") else 8

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        relocation = "static" if self.triple.startswith("x86") else "default"
        return target.create_target_machine(self.cpu, self.features, 3, relocation, "jitdefault", jit=True)

    def key(self) -> str:
        return repr((self, self.lanes, llvmlite.__version__))


@functools.cache
def host() -> Target:
    """This processor, unless the variables with which Numba is told of another name one."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return Target(llvm.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every platform can tell; its processor's name then decides.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_object(source: str, target: Target, check: str | None) -> bytes:
    """An object file that exports the function "kernel". `check` is the IR of `fewfire_access`, or None."""
    machine, context = target.machine(), llvm.create_context()
    module, *others = (llvm.parse_assembly(each, context) for each in (source, check) if each)
    for each in (module, *others):
        each.triple, each.data_layout = target.triple, str(machine.target_data)
    for other in others:
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "kernel":
            value.linkage = "internal"
    module.verify()
    # Kernels spell out their own vectors. LLVM's attempts at more would only make compiling slower.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.slp_vectorization = tuning.loop_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


class Library:
    """Loaded machine code. The `address` of its kernel is valid while it lives."""

    def __init__(self, code: bytes) -> None:
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, host().machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")
