"""Compiles a function with Numba, through a cache on disk that heals itself."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core.serialize import dumps


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    # Caching is refused where no folder can be written to, and absent where Numba is switched off.
    with contextlib.suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
        dispatcher._cache._cache_file = _Checked(dispatcher._cache._cache_file)
    return dispatcher


class _Checked:
    """Numba's cache files with a checksum on each entry. A missing or damaged entry is compiled again.

    Numba itself unpickles whatever it finds, and would run machine code that has been damaged.
    """

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        try:
            digest, payload = self._files.load(key) or (None, b"")
            return pickle.loads(payload) if digest == hashlib.sha256(payload).digest() else None
        except Exception:  # A damaged pickle can raise anything.
            self.flush()  # Saving reads the index too, so it must be sound by then.
            return None

    def save(self, key: Any, entry: Any) -> None:
        payload = dumps(entry)
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # The next run compiles again.
            self._files.save(key, (hashlib.sha256(payload).digest(), payload))

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._files.flush()
