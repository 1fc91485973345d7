"""The binary formats of event cameras."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data.formats.aedat import decode_aedat, unwrapped
from fewfire.data.formats.recording import MAX_EVENTS, Recording, check_count

SUFFIXES = (".bin", ".aedat", ".aedat2", ".aedat4", ".raw", ".dat", ".es")
_DAT_CHANGES = (0, 12)  # The type of a change in brightness, in older and newer files.
_UNREAD_STREAMS = {0: "generic", 3: "display", 4: "colour"}  # By an Event Stream's type.
_UNSTATED = (2048, 2048)  # The largest sensor that EVT can address, which no camera has.


def read_camera(path: Path) -> Recording:
    with open(path, "rb") as file:
        head = file.read(2**16)
    suffix, size = path.suffix.lower(), path.stat().st_size
    if head.startswith(b"#!AER-DAT4"):
        return _read_with_faery(path, "aedat")
    if head.startswith(b"#!AER-DAT"):
        check_count(size // 8)
        return decode_aedat(path.read_bytes())
    if suffix == ".bin":
        check_count(size // 5)
        return decode_nmnist(path.read_bytes())
    if suffix == ".dat":
        check_count(size // 8)
        return _decode_dat(path.read_bytes(), _prophesee_header(head, "DAT"))
    if suffix == ".raw":
        _check_evt(_prophesee_header(head, "EVT"), size)
        return _read_with_faery(path, "evt")
    if suffix == ".es":
        _check_event_stream(head)
        return _read_with_faery(path, "es")
    raise ValueError(
        "has no line that gives its version, so it is AEDAT 1.0 or no AEDAT at all; "
        "only 2.0, 3.1 and 4 can be read"
    )


def decode_nmnist(raw: bytes) -> Recording:
    """Five bytes an event: x, y, a bit of polarity and 23 bits of microseconds."""
    if len(raw) % 5:
        raise ValueError(f"is truncated, or not in N-MNIST's format: {len(raw):,} bytes, and an event has 5")
    x, y, high, middle, low = np.frombuffer(raw, np.uint8).reshape(-1, 5).T
    t = (high & 127).astype(np.int64) << 16 | middle.astype(np.int64) << 8 | low
    overflow = y == 240  # No event, but a mark that 2^13 microseconds are to be added to all later times.
    if overflow.any():
        return Recording(t + (overflow.cumsum() << 13), x, y, high >> 7, "us").take(~overflow)
    return Recording(t, x, y, high >> 7, "us")


def _prophesee_header(head: bytes, kind: str) -> bytes:
    header = re.match(rb"(?:% [^\n]*\n)*?% end\r?\n|(?:% [ -~\t\r\x80-\xff]*\n)+", head)
    if header is None:
        raise ValueError(f"has no header that says which version of Prophesee's {kind} format it is")
    return header[0]


def _decode_dat(raw: bytes, header: bytes) -> Recording:
    """After the header, a byte each for the events' type and size, then a time and an address for each."""
    numbers = re.findall(rb"(?m)^% (\w+) +(\d{1,18})\s*$", header.lower())
    stated = {name.decode(): int(value) for name, value in numbers}
    body = memoryview(raw)[len(header) :]
    if len(body) < 2 or body[:2] == b"% ":
        raise ValueError("is truncated: it ends in its header")
    version = stated.get("version", 2)
    if body[0] not in _DAT_CHANGES or body[1] != 8 or version not in (1, 2):
        raise ValueError(
            f"is Prophesee DAT of version {version} with events of type {body[0]} and size {body[1]}; "
            "only changes in brightness (type 0 or 12, size 8, version 1 or 2) can be read"
        )
    if len(body) % 8 != 2:
        raise ValueError("is truncated: it ends in the middle of an event")
    stamps, address = np.frombuffer(body, "<u4", offset=2).reshape(-1, 2).T
    x_bits, y_bits = (9, 8) if version == 1 else (14, 14)
    x, y = address & (1 << x_bits) - 1, address >> x_bits & (1 << y_bits) - 1
    p = address >> x_bits + y_bits & 15 != 0
    sensor = (stated["width"], stated["height"], 2) if stated.get("width") and stated.get("height") else ()
    return Recording(unwrapped(stamps) + stated.get("t0", 0), x, y, p, "us", sensor)


def _check_evt(header: bytes, size: int) -> None:
    """The decoder would guess a missing version, and ignore half an event at the end."""
    stated = re.search(rb"(?i)% (?:evt |format evt)(\d)\.?(\d?)", header)
    if stated is None:
        raise ValueError("has no header that says which version of Prophesee's EVT format it is")
    version = f"{int(stated[1])}.{int(stated[2] or 0)}"
    word = {"2.0": 4, "2.1": 8, "3.0": 2}.get(version)
    if word is None:
        raise ValueError(f"is in Prophesee's EVT {version}, and only 2.0, 2.1 and 3.0 can be read")
    if (size - len(header)) % word:
        raise ValueError("is truncated: it ends in the middle of an event")


def _check_event_stream(head: bytes) -> None:
    """The signature is followed by three bytes of version and one of type."""
    if not head.startswith(b"Event Stream") or len(head) < 16:
        return
    if head[12] != 2:
        raise ValueError(f"is an Event Stream of version {head[12]}, and only version 2 can be read")
    if head[15] in _UNREAD_STREAMS:
        raise ValueError(
            f"is a {_UNREAD_STREAMS[head[15]]} Event Stream, and only DVS and ATIS ones can be read"
        )


def _read_with_faery(path: Path, kind: Any) -> Recording:
    try:
        import faery
    except ImportError:
        raise ImportError(f"{path} needs a decoder: pip install 'fewfire[cameras]'") from None
    chunks: list[np.ndarray] = [np.empty(0, faery.EVENTS_DTYPE)]
    count = 0
    try:
        stream: Any = faery.events_stream_from_file(path, dimensions_fallback=_UNSTATED, file_type=kind)
        for chunk in stream:
            chunks.append(chunk)
            if (count := count + len(chunk)) > MAX_EVENTS:
                break
    except BaseException as error:
        # The decoder raises plain Exception, and a panic of its Rust code is not even that.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        if "no event tracks" in str(error):
            raise ValueError("holds only frames, IMU samples or triggers, and no events") from None
        raise ValueError(f"is truncated or damaged: {error}") from None
    check_count(count)
    events, size = np.concatenate(chunks), tuple(stream.dimensions())
    sensor = () if size == _UNSTATED else (*size, 2)
    return Recording(events["t"], events["x"], events["y"], events["on"], "us", sensor)
