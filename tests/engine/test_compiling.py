"""Starting up, and the cache of machine code."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fewfire as ff
from fewfire.engine.cpu.compiler import cache


def test_imports_stay_light_and_a_warm_start_needs_no_compiler(tmp_path):
    torch.save(
        [ff.Events.from_dense(torch.ones(1, 1, 1)), ff.nn.DeltaGRU(1, 1)(torch.ones(1, 1))], tmp_path / "x"
    )
    ff.nn.LIF(3, 3)(torch.ones(2, 1, 3))[0].sum().backward()
    script = """
import sys, torch, fewfire as ff
torch.load(sys.argv[1])
def loaded(*names): return [name for name in names if name in sys.modules]
print(loaded("numba", "llvmlite", "sklearn", "scipy", "h5py", "matplotlib", "soundfile", "triton"))
ff.nn.LIF(3, 3)(torch.ones(2, 1, 3))[0].sum().backward()
print(loaded("numba", "sympy", "torch._dynamo", "torch.utils.cpp_extension"))
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "x"], capture_output=True, text=True, check=True
    )
    assert (result.stdout, result.stderr) == ("[]\n[]\n", "")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWFIRE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_cache_entry_is_built_again(cache_folder, damage):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"unused") == b"first"
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"second") == b"second"
    assert cache.cached("another key", lambda: b"third") == b"third"


def test_an_unwritable_cache_only_warns(cache_folder):
    cache_folder.write_text("a file in the folder's place")
    with pytest.warns(ff.FallbackWarning, match="FEWFIRE_CACHE"):
        assert cache.cached("key", lambda: b"code") == b"code"


def test_builders_that_race_leave_one_whole_entry(cache_folder):
    payload = bytes(1 << 20)
    with ThreadPoolExecutor(8) as executor:
        assert set(executor.map(lambda _: cache.cached("key", lambda: payload), range(32))) == {payload}
    assert len(list(cache_folder.iterdir())) == 1
