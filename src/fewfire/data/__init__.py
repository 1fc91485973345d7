"""Readers, encoders and batching for recordings of events, audio and signals."""

from fewfire.data._files import natural as natural
from fewfire.data._live import Live as Live
from fewfire.data._live import LiveEvents as LiveEvents
from fewfire.data._live import live as live
from fewfire.data._load import Splits, encode, load, load_examples
from fewfire.data._load import groups_in as groups_in
from fewfire.data._load import unseen as unseen
from fewfire.data._propose import propose
from fewfire.data._settings import FITTED as FITTED
from fewfire.data._settings import MAX_CLASSES as MAX_CLASSES
from fewfire.data._settings import MAX_STEPS as MAX_STEPS
from fewfire.data._settings import OWN_SOURCES as OWN_SOURCES
from fewfire.data._settings import SOURCES, Settings
from fewfire.data._settings import encoding_of as encoding_of
from fewfire.data._settings import grid_of as grid_of
from fewfire.data.batches.collate import Batch, collate
from fewfire.data.batches.samples import Samples, concat
from fewfire.data.encoding.causal import check_causal as check_causal
from fewfire.data.encoding.causal import front_end as front_end
from fewfire.data.encoding.features import magnitude_weights as magnitude_weights
from fewfire.data.formats.audio_pipes import read_live as read_live
from fewfire.data.formats.columns import spells as spells
from fewfire.data.formats.tables import decode as decode
from fewfire.data.sources.download import is_at_hand as is_at_hand
from fewfire.data.sources.groups import choose_groups as choose_groups
from fewfire.data.sources.groups import identity as identity
from fewfire.data.sources.items import lot as lot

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
