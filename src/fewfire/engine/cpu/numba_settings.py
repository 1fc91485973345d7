"""Sets Numba up for the kernels, and leaves the user's own Numba code as it was."""

import contextlib
import gc
from collections.abc import Iterator

from numba import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target


@contextlib.contextmanager
def for_kernels() -> Iterator[None]:
    """Only Numba's IR is used, and `machine` optimises that. Its many small objects need no collector."""
    with global_compiler_lock:
        cpu_target.target_context.codegen()  # All Numba code shares it: make it with the user's settings.
        before, collecting = (config.OPT, config.DISABLE_JIT), gc.isenabled()
        config.OPT, config.DISABLE_JIT = type(config.OPT)(0), False
        gc.disable()
        try:
            yield
        finally:
            config.OPT, config.DISABLE_JIT = before
            if collecting:
                gc.enable()
