"""AEDAT 2.0 and 3.1, the formats of jAER and cAER."""

import re
import struct
from typing import NamedTuple

import numpy as np

from fewfire.data.formats.recording import Recording

_PACKET = struct.Struct("<HHIIIIII")
_POLARITY_PACKET = 1
_OTHER_SENSES = {2: "frames", 6: "a cochlea's events", 12: "a neuron chip's spikes"}  # By type of packet.
_SIZES = {
    "dvs128": (128, 128),
    "tmpdiff128": (128, 128),
    "davis128": (128, 128),
    "davis208": (208, 192),
    "davis240": (240, 180),
    "davis346": (346, 260),
    "davis640": (640, 480),
    "dvs640": (640, 480),
}


class _Address(NamedTuple):
    """The bits that hold each field, and those that mark a frame, an IMU sample or a trigger."""

    x: int
    y: int
    polarity: int
    no_event: int

    def fits(self, addresses: np.ndarray) -> bool:
        events = addresses[addresses & self.no_event == 0]
        return not (events & (0xFFFFFFFF ^ (self.x | self.y | self.polarity))).any()


_DVS128 = _Address(x=0x7F << 1, y=0x7F << 8, polarity=1, no_event=1 << 31 | 1 << 15)
_DAVIS = _Address(x=0x3FF << 12, y=0x1FF << 22, polarity=1 << 11, no_event=1 << 31 | 1 << 10)
_DVS640 = _Address(x=0x3FF << 1, y=0x3FF << 11, polarity=1, no_event=1 << 31)
_ADDRESSES = {"dvs128": _DVS128, "tmpdiff128": _DVS128, "davis": _DAVIS, "dvs640": _DVS640}


def decode_aedat(raw: bytes) -> Recording:
    version = raw[9:12]
    if version not in (b"2.0", b"3.1"):
        raise ValueError(
            f"is AEDAT {version.decode(errors='replace')!r}, and only 2.0, 3.1 and 4 can be read; convert it"
        )
    return _decode_version2(raw) if version == b"2.0" else _decode_version3(raw)


def unwrapped(stamps: np.ndarray) -> np.ndarray:
    """Times from a 32-bit clock, which starts again every 72 minutes. Events may be a little out of order."""
    t = stamps.astype(np.int64)
    steps = np.diff(t, prepend=t[:1])
    # An event from just before a wrap may be written after it. Any shorter leap forward is a pause.
    late = steps > 2**32 - 2**24
    return t + (((steps < -(2**31)).cumsum() - late.cumsum()) << 32)


def _sensor_of(chip: str) -> tuple[int, ...]:
    return next(((*size, 2) for name, size in _SIZES.items() if name in chip.lower()), ())


def _decode_version2(raw: bytes) -> Recording:
    """Lines that start with #, then for each event a big-endian address and time."""
    # A DAVIS's event may start with # too, but its fourth byte is zero, which no line of text holds.
    lines = re.match(rb"(?:#[^\0\n]*\n)+", raw)
    if lines is None:
        raise ValueError("is truncated: its header does not end")
    header = lines[0]
    if (len(raw) - len(header)) % 8 == 6 and header.endswith(b"\n#\n"):  # Those were an event's first bytes.
        header = header[:-2]
    rest = raw[len(header) : len(header) + 8]
    if (len(raw) - len(header)) % 8 or (rest.startswith(b"#") and b"\0" not in rest):
        raise ValueError("is truncated: it ends in its header or in the middle of an event")
    addresses, stamps = np.frombuffer(raw, ">u4", offset=len(header)).astype(np.uint32).reshape(-1, 2).T
    named = re.search(rb"(?m)^# *AEChip: *([!-~]+)", header)
    chip = named[1].decode().rpartition(".")[2] if named else ""
    layout = _named_layout(chip) if chip else _fitting_layout(addresses, b"v2e" in header)
    kept = addresses & layout.no_event == 0
    # Dividing by a mask's lowest bit moves the field down to bit 0.
    x, y, p = ((addresses[kept] & mask) // (mask & -mask) for mask in layout[:3])
    return Recording(unwrapped(stamps[kept]), x, y, p, "us", _sensor_of(chip))


def _named_layout(chip: str) -> _Address:
    for name, layout in _ADDRESSES.items():
        # Pairs of cameras have a bit that tells the two apart, and would be read as one.
        if name in chip.lower() and not re.search("(?i)stereo|multi", chip):
            return layout
    raise ValueError(
        f"is AEDAT 2.0 from the chip {chip[:60]!r}, and only a DVS128, DAVIS or DVS640 can be read; "
        "export its events as text or as AEDAT 4"
    )


def _fitting_layout(addresses: np.ndarray, is_simulated: bool) -> _Address:
    """A DVS128 uses only the low 16 bits, and a DAVIS none of the low ten."""
    pixels = addresses[addresses >> 31 == 0]
    if pixels.max(initial=0) < 2**16:
        return _DVS128
    if _DAVIS.fits(pixels) and not (pixels & _DAVIS.no_event).all():
        return _DAVIS
    if is_simulated and _DVS640.fits(pixels):  # The third and last kind of camera that v2e writes.
        return _DVS640
    raise ValueError(
        "is AEDAT 2.0 that names no AEChip in its header, and its addresses are those of neither a DVS128 "
        "nor a DAVIS; export its events as text or as AEDAT 4"
    )


def _decode_version3(raw: bytes) -> Recording:
    """Lines of text, then packets, of which only those of polarity events are read."""
    end = re.search(rb"#!END-HEADER\r?\n", raw)
    if end is None:
        raise ValueError("is truncated: its header does not end")
    if (form := re.search(rb"#Format: *(\w+)", raw[: end.start()])) and form[1] != b"RAW":
        raise ValueError(f"is compressed as {form[1].decode()}, and only RAW packets can be read")
    place, packets, overflows, kinds = end.end(), [np.empty((0, 2), "<u4")], [0], set()
    while place < len(raw):
        if place + _PACKET.size > len(raw):
            raise ValueError(f"is truncated: it ends in the header of the packet at byte {place:,}")
        kind, _, size, _, overflow, capacity, number, _ = _PACKET.unpack_from(raw, place)
        if (
            number > capacity
            or overflow >= 2**30
            or kind > 0x7FFF
            or (kind == _POLARITY_PACKET and size != 8)
        ):
            raise ValueError(f"is damaged: the packet at byte {place:,} has an impossible header")
        if place + _PACKET.size + size * capacity > len(raw):
            raise ValueError(f"is truncated: it ends in the packet at byte {place:,}")
        if kind == _POLARITY_PACKET:
            packets.append(np.frombuffer(raw, "<u4", 2 * number, place + _PACKET.size).reshape(-1, 2))
            overflows.append(overflow << 31)
        kinds.add(kind)
        place += _PACKET.size + size * capacity
    if _POLARITY_PACKET not in kinds and (others := kinds & _OTHER_SENSES.keys()):
        raise ValueError(f"holds {_OTHER_SENSES[min(others)]}, and only a camera's events can be read")
    data, stamps = np.concatenate(packets).T
    t = np.repeat(overflows, [len(packet) for packet in packets]) + stamps
    source = re.search(rb"#Source \d+: *(\w+)", raw[: end.start()])
    sensor = _sensor_of(source[1].decode() if source else "")
    recording = Recording(t, data >> 17 & 0x1FFF, data >> 2 & 0x1FFF, data >> 1 & 1, "us", sensor)
    return recording.take(data & 1 == 1)
