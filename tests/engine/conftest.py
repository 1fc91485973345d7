import pytest

from fewfire.engine.cpu import bands
from fewfire.engine.cpu.compiler import bounds, ir_tools, library
from fewfire.engine.cpu.listwise import pools, sums
from fewfire.engine.cpu.passes import backward_layout, dropout, forward_layout
from fewfire.engine.cpu.products.conv import lines
from fewfire.engine.cpu.runtime import threads


@pytest.fixture
def fresh_layouts():
    """They are cached, and depend on what these tests replace."""
    caches = [forward_layout.forward_layout, backward_layout.backward_layout]
    caches += bands.layout.forward_layout, bands.layout.backward_layout
    caches += [module._layout for module in (dropout, lines, pools, sums)]
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def without_vpcompress(monkeypatch):
    """Spells out the one instruction of AVX-512 that the kernels ask for by name."""
    declare = ir_tools.declare

    def spelled_out(b, name, kind, *arguments):
        if "avx512" not in name:
            return declare(b, name, kind, *arguments)
        (vector, moved, mask), place = arguments, ir_tools.I32(0)
        for lane in map(ir_tools.I32, range(16)):
            is_set = b.extract_element(mask, lane)
            moved = b.select(is_set, b.insert_element(moved, b.extract_element(vector, lane), place), moved)
            place = b.add(place, b.zext(is_set, ir_tools.I32))
        return moved

    monkeypatch.setattr(ir_tools, "declare", spelled_out)


@pytest.fixture
def compiled(monkeypatch):
    """The sources that are linked from here on."""
    sources, address = set(), library.address
    monkeypatch.setattr(library, "address", lambda source: sources.add(source) or address(source))
    return sources


@pytest.fixture
def many_threads(monkeypatch):
    """Splits even tiny jobs five ways."""
    monkeypatch.setattr(threads, "workers", lambda work, most: max(1, min(5, most)))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(bounds, "enabled", True)
