"""Takes a trained model to where it runs: a live stream, C for a microcontroller, or ONNX."""

from fewfire.deploy._stream import Stream

__all__ = ["Stream"]
