"""The resident memory of this process. Needs Linux."""

import ctypes
import gc
import re
from pathlib import Path


def peak_growth(work):
    """The bytes by which `work` raises the peak, once all that was free has gone back to the system."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
