"""The binary formats of event cameras."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data._recording import Recording, check_count

_THROUGH_FAERY = {".aedat": "aedat", ".aedat4": "aedat", ".raw": "evt", ".dat": "dat", ".es": "es"}
SUFFIXES = (".bin", *_THROUGH_FAERY)
_PACKET = struct.Struct("<HHIIIIII")


def read_camera(path: Path) -> Recording:
    with open(path, "rb") as file:
        head = file.read(2**16)
    if head.startswith(b"#!AER-DAT") and not head.startswith(b"#!AER-DAT4"):
        check_count(path.stat().st_size // 8)
        return decode_aedat3(path.read_bytes())
    if path.suffix.lower() == ".bin":
        check_count(path.stat().st_size // 5)
        return decode_nmnist(path.read_bytes())
    return _read_with_faery(path, head)


def decode_nmnist(raw: bytes) -> Recording:
    """Five bytes an event: x, y, a bit of polarity and 23 bits of microseconds."""
    if len(raw) % 5:
        raise ValueError(f"is truncated, or not in N-MNIST's format: {len(raw):,} bytes, and an event has 5")
    x, y, high, middle, low = np.frombuffer(raw, np.uint8).reshape(-1, 5).T
    t = (high & 127).astype(np.int64) << 16 | middle.astype(np.int64) << 8 | low
    overflow = y == 240
    if overflow.any():
        return Recording(t + (overflow.cumsum() << 13), x, y, high >> 7, "us").take(~overflow)
    return Recording(t, x, y, high >> 7, "us")


def decode_aedat3(raw: bytes) -> Recording:
    """AEDAT 3.1: lines of text, then packets, of which only those of polarity events (type 1) are read."""
    if not raw.startswith(b"#!AER-DAT3.1"):
        version = raw[9:12].decode(errors="replace")
        raise ValueError(f"is AEDAT {version!r}, and only 3.1 and 4 can be read; convert it to AEDAT 4")
    end = re.search(rb"#!END-HEADER\r?\n", raw)
    if end is None:
        raise ValueError("is truncated: its header does not end")
    if (form := re.search(rb"#Format: *(\w+)", raw[: end.start()])) and form[1] != b"RAW":
        raise ValueError(f"is compressed as {form[1].decode()}, and only RAW packets can be read")
    place, packets, overflows = end.end(), [np.empty((0, 2), "<u4")], [0]
    while place < len(raw):
        if place + _PACKET.size > len(raw):
            raise ValueError(f"is truncated: it ends in the header of the packet at byte {place:,}")
        kind, _, size, _, overflow, capacity, number, _ = _PACKET.unpack_from(raw, place)
        if number > capacity or overflow >= 2**30 or kind > 0x7FFF or (kind == 1 and size != 8):
            raise ValueError(f"is damaged: the packet at byte {place:,} has an impossible header")
        if place + _PACKET.size + size * capacity > len(raw):
            raise ValueError(f"is truncated: it ends in the packet at byte {place:,}")
        if kind == 1:
            packets.append(np.frombuffer(raw, "<u4", 2 * number, place + _PACKET.size).reshape(-1, 2))
            overflows.append(overflow << 31)
        place += _PACKET.size + size * capacity
    data, stamps = np.concatenate(packets).T
    t = np.repeat(overflows, [len(packet) for packet in packets]) + stamps
    return Recording(t, data >> 17 & 0x1FFF, data >> 2 & 0x1FFF, data >> 1 & 1, "us").take(data & 1 == 1)


def _read_with_faery(path: Path, head: bytes) -> Recording:
    kind = _THROUGH_FAERY[path.suffix.lower()]
    if kind in ("evt", "dat"):
        _check_prophesee(kind, head, path.stat().st_size)
    try:
        import faery
    except ImportError:
        raise ImportError(f"{path} needs a decoder: pip install 'fewfire[cameras]'") from None
    chunks: list[np.ndarray] = [np.empty(0, faery.EVENTS_DTYPE)]
    try:
        stream: Any = faery.events_stream_from_file(path, file_type=kind)
        count = 0
        for chunk in stream:
            chunks.append(chunk)
            check_count(count := count + len(chunk))
    except BaseException as error:
        # The decoder raises plain Exception, and a panic of its Rust code is not even that.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"is truncated or damaged: {error}") from None
    events = np.concatenate(chunks)
    return Recording(events["t"], events["x"], events["y"], events["on"], "us")


def _check_prophesee(kind: str, head: bytes, size: int) -> None:
    """The decoder would guess a missing version, and ignore half an event at the end."""
    header = re.match(rb"(?:% [^\n]*\n)*?% end\r?\n|(?:% [ -~\t\r\x80-\xff]*\n)+", head)
    version = header and re.search(rb"(?i)% (?:evt |format evt)(2\.?1|2|3)", header[0])
    if header is None or (kind == "evt" and not version):
        raise ValueError(f"has no header that says which version of Prophesee's {kind.upper()} format it is")
    word = {b"3": 2, b"2": 4}.get(version[1], 8) if kind == "evt" and version else 8
    if (size - header.end() - (2 if kind == "dat" else 0)) % word:
        raise ValueError("is truncated: it ends in the middle of an event")
