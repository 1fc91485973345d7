"""Recipes on nodes that share no folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.testing import assert_close

import fewfire as ff
from fewfire.training.runs import folders
from fewfire.training.runs.progress import Progress
from tests.distributed.cases import launch
from tests.distributed.test_recipes import recipe, weights, without_a_report  # noqa: F401


def nodes_of(recipe, folder):  # noqa: F811
    """Each has its own copy of the recipe and the data."""
    nodes = [folder / name for name in "ab"]
    for node in nodes:
        shutil.copytree(recipe.parent / "clips", node / "clips")
        shutil.copy(recipe, node)
    return nodes


def on_separate_folders(nodes):
    def train(order, out="run", resume=False, **changes):
        os.chdir(nodes[order[dist.get_rank()]])
        return ff.training.train("recipe.toml", out, changes={"workers": 2, **changes}, resume=resume)

    without_a_report()
    train([0, 1], "straight", mode="shard", epochs=3)
    train([0, 1], mode="shard", epochs=1)
    train([1, 0], epochs=2, resume=True)  # Rank 0 is now on the node without a save, and must learn the mode.
    run = train([0, 1], epochs=3, resume=True)  # And now on the node whose save is the older.

    train([1, 0], "straight", epochs=1)
    with pytest.raises(ValueError, match="ranks 0 and 1 find different runs"):
        train([0, 1], "straight", resume=True)
    if dist.get_rank() == 1:
        (nodes[1] / "clips/a/0.csv").rename(nodes[1] / "clips/a/renamed.csv")
    with pytest.raises(ValueError, match="rank 1 has other recordings than rank 0"):
        train([0, 1], "other")
    return run.model.state_dict()


@pytest.mark.filterwarnings("ignore:.*threads")
def test_a_run_resumes_exactly_whichever_node_has_its_last_save(recipe, tmp_path):  # noqa: F811
    nodes = nodes_of(recipe, tmp_path)
    models = launch(on_separate_folders, 2, nodes)
    assert_close(weights(nodes[0] / "run"), weights(nodes[0] / "straight"), rtol=0, atol=0)
    for model in models:
        assert_close(model, ff.training.load_run(nodes[0] / "run").model.state_dict(), rtol=0, atol=0)


@contextlib.contextmanager
def torchrun(nodes, meeting, *options):
    """Starts the nodes in turn, which numbers them. They meet in a file, so all stays on the loopback."""
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}"]
    command += ["-m", "fewfire", "train", "recipe.toml", "--epochs", "40", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    agents = [subprocess.Popen(command, cwd=node, env=environment, **pipes) for node in nodes]
    try:
        yield agents
    finally:
        for agent in agents:
            kill(agent)


def kill(agent):
    """As when its machine loses power: the agent and its worker end with no word."""
    if agent.poll() is None:
        lists = Path(f"/proc/{agent.pid}/task").glob("*/children")
        for pid in [agent.pid, *(int(pid) for file in lists for pid in file.read_text().split())]:
            os.kill(pid, signal.SIGKILL)
    agent.wait()


@pytest.mark.skipif(not os.environ.get("FEWFIRE_TEST_NODES"), reason="it is slow; run make test-nodes")
def test_torchrun_resumes_after_a_node_is_killed(recipe, tmp_path):  # noqa: F811
    nodes = nodes_of(recipe, tmp_path)
    with torchrun(nodes, tmp_path / "first", "--out", "straight") as agents:
        printed = [agent.communicate(timeout=900)[0] for agent in agents]
        assert [agent.returncode for agent in agents] == [0, 0], printed
    assert not (nodes[1] / "straight").exists()

    with torchrun(nodes, tmp_path / "second", "--out", "run") as (survivor, victim):
        while not (nodes[0] / "run" / folders.MODEL).exists():
            assert survivor.poll() is None, survivor.communicate()[0]
            time.sleep(0.01)
        kill(victim)
        assert "rank 1 died or froze" in survivor.communicate(timeout=900)[0] and survivor.returncode
    assert 0 < len(Progress.load(nodes[0] / "run").history) < 40

    with torchrun(nodes[::-1], tmp_path / "third", "--out", "run", "--resume") as agents:
        printed = [agent.communicate(timeout=900)[0] for agent in agents]
        assert [agent.returncode for agent in agents] == [0, 0], printed
    assert "resuming after epoch" in printed[0]
    assert_close(weights(nodes[1] / "run"), weights(nodes[0] / "straight"), rtol=0, atol=0)
