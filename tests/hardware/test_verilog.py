"""The exported Verilog, in Verilator and Yosys."""

import json
import re
import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from fewfire.cli import main
from fewfire.hardware import Memory, Workload, estimate, simulate
from tests.hardware.cases import CORNERS, SMALL, assert_bit_exact

pytest.importorskip("amaranth", reason="needs the extra 'hardware'")


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)} on the PATH")


@pytest.fixture(scope="module")
def verilog(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "core.v"
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(SMALL).items()]
    assert main(["hardware", "export", "--out", str(path), *sizes]) == 0
    return path


def test_the_documented_ports_are_the_exported_ones(verilog):
    top = re.search(r"module fewfire_core\(.*?endmodule", verilog.read_text(), re.DOTALL)[0]
    exported = {
        (name, way) for way, name in re.findall(r"^ *(in|out)put (?:signed )?(?:\[.*\] )?(\w+);", top, re.M)
    }
    page = (Path(__file__).parents[2] / "docs/reference/core.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \| (in|out) \|", page, re.M)
    assert exported == {(name, way) for names, way in rows for name in re.findall(r"\w+", names)}


def test_memories_have_no_initial_contents(verilog):
    assert "initial" not in verilog.read_text()


@pytest.mark.parametrize(("lanes", "message"), [("0", "from 1 to 256, got 0"), ("256", "over the limit")])
def test_a_failed_export_is_one_line_and_keeps_the_old_file(tmp_path, capsys, lanes, message):
    path = tmp_path / "core.v"
    path.write_text("mine")
    assert main(["hardware", "export", "--out", str(path), "--lanes", lanes]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert path.read_text() == "mine"


@needs("verilator")
def test_verilator_accepts_it_without_a_warning(verilog):
    ran = subprocess.run(["verilator", "--lint-only", verilog], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


@needs("yosys")
def test_yosys_finds_a_multiplier_in_each_lane_and_no_latch_or_loop(verilog):
    script = "read_verilog core.v; synth -flatten -noalumacc -top fewfire_core -run :fine; check -assert; "
    subprocess.run(
        ["yosys", "-qp", script + "tee -q -o cells.json stat -json"], cwd=verilog.parent, check=True
    )
    cells = json.loads((verilog.parent / "cells.json").read_text())["design"]["num_cells_by_type"]
    assert cells["$mul"] == SMALL.lanes + 1  # and a small one for addresses
    assert cells["$mem_v2"] == 2 * SMALL.lanes + 3  # and the lists and two queues
    assert not any("latch" in cell for cell in cells)


@needs("verilator", "make", "g++")
def test_the_verilog_equals_both_models():
    workloads = list(CORNERS.values())
    workloads += [Workload.random(11, 7, 8, sparsity=n / 200, inputs=n % 8, seed=n) for n in range(200)]
    for latency in (0, 3, 40):
        memory = Memory(latency=latency)
        for workload, (results, cost) in zip(workloads, simulate(workloads, SMALL, memory), strict=True):
            assert_bit_exact(workload, results)
            assert cost == estimate(workload, SMALL, memory)

    stalled = simulate(workloads, SMALL, Memory(latency=5, stall=0.5), jitter=0.5)
    for workload, (results, _) in zip(workloads, stalled, strict=True):
        assert_bit_exact(workload, results)

    for memory in (Memory(latency=0, stall=0.5), Memory(latency=40, stall=0.2)):
        simulated = sum(cost.cycles for _, cost in simulate(workloads, SMALL, memory))
        assert sum(estimate(w, SMALL, memory).cycles for w in workloads) == pytest.approx(simulated, rel=0.03)
