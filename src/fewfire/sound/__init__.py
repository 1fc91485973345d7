"""What stands before and after a model that listens: NumPy only, in chunks of any size and constant memory.

Each part is a frozen value. Its `start()` gives a state with `push(chunk)`, and `push` gives the same results
however the input is cut into chunks.
"""

from fewfire.sound.detector import Detection, Detector, Report
from fewfire.sound.front_end import Analysis, FrontEnd, band_levels, follow, spectrum_tables
from fewfire.sound.resampling import Resampler, Resampling

__all__ = [
    "Analysis",
    "Detection",
    "Detector",
    "FrontEnd",
    "Report",
    "Resampler",
    "Resampling",
    "band_levels",
    "follow",
    "spectrum_tables",
]
