"""The core, in Amaranth. Nothing else in the package imports Amaranth when it is itself imported."""

try:
    import amaranth  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("building the core needs Amaranth: pip install 'fewfire[hardware]'") from error

from fewfire.hardware._rtl.core import build_core

__all__ = ["build_core"]
