"""Takes a trained model to where it runs: a live stream, C for a microcontroller, or ONNX."""

from fewfire.deploy._files import check_free as check_free
from fewfire.deploy._files import named as named
from fewfire.deploy._files import write_files as write_files
from fewfire.deploy._onnx import to_onnx
from fewfire.deploy._stepped import Stepped as Stepped
from fewfire.deploy._stream import Stream
from fewfire.deploy.c.export import Footprint, to_c
from fewfire.deploy.c.text import check_name as check_name

__all__ = ["Footprint", "Stream", "to_c", "to_onnx"]
