"""Optimises LLVM IR for a processor, and loads the machine code."""

import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

_NO_CHECK = "define void @fewfire_access(i64 %address, i64 %size) alwaysinline { ret void }"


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
        return repr((self, llvmlite.__version__))


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every platform can tell; its processor's name then decides.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_object(
    sources: Iterable[str], exported: Collection[str], target: Target, check: str | None
) -> bytes:
    """Links IR modules into one object file. `check` is the IR of `fewfire_access`, or None."""
    machine, context = target.machine(), llvm.create_context()
    module, *others = (llvm.parse_assembly(source, context) for source in (*sources, check or _NO_CHECK))
    for each in (module, *others):
        each.triple, each.data_layout = target.triple, str(machine.target_data)
    for other in others:
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    # With no call into Python left, a kernel has no error for torch's thread pool to swallow.
    foreign = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if foreign:
        raise RuntimeError(
            f"fewfire's kernels should be self-contained, but this Numba made them call {foreign}"
        )
    return machine.emit_object(module)


class Library:
    """Loaded machine code. Its addresses are valid while it lives."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly("", llvm.create_context()), host().machine()
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
