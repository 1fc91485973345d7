"""Readers, encoders and batching for recordings of events and audio."""

from fewfire.data._collate import Batch, collate
from fewfire.data._load import Splits, encode, load, load_examples
from fewfire.data._propose import propose
from fewfire.data._samples import Samples, concat
from fewfire.data._settings import SOURCES, Settings

__all__ = [
    "SOURCES",
    "Batch",
    "Samples",
    "Settings",
    "Splits",
    "collate",
    "concat",
    "encode",
    "load",
    "load_examples",
    "propose",
]
