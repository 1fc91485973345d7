"""A job with a faulty rank ends, names that rank, and leaves no process behind."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import fewfire as ff
from fewfire.distributed import Pipeline, RankError, _membership
from tests.distributed.cases import cross_entropy, delayed, launch, plain, vectors

TIMEOUT = 4
PROMISE = 10  # Seconds beyond the timeout; see docs/how-to/distributed.md.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)


def complain():
    raise ValueError("a bad batch")


def pipeline():
    running = Pipeline(plain(), [3, 2, 2], cross_entropy, delayed())
    return lambda x, labels: running.step(x, labels)


def data_parallel():
    model = torch.nn.parallel.DistributedDataParallel(plain())
    return lambda x, labels: cross_entropy(model(x), labels).backward()


def sharded():
    layer = ff.distributed.Sharded(ff.nn.LIF(6, 9)).double()

    def step(x, labels):
        with ff.backend("reference"):
            layer(x[None].double())

    return step


def train(mode, fault, culprit, folder):
    (folder / f"{os.getpid()}.pid").touch()
    step = mode()
    for k, (x, _, labels) in enumerate(vectors(50)):
        if k == 6 and dist.get_rank() == culprit:
            (folder / "began").write_text(str(time.time()))
            fault()
        step(x, labels)


# The mode, the fault, the faulty one of three ranks, and the error.
CASES = {
    "dead stage": (pipeline, die, 1, "rank 1 died"),
    "stuck last stage": (pipeline, hang, 2, "rank 2 got stuck"),
    "frozen shard": (sharded, freeze, 1, "rank 1 died or froze"),
    "stuck replica": (data_parallel, hang, 0, "rank 0 got stuck"),
    "raising stage": (pipeline, complain, 2, "a bad batch"),
}


def outcome(mode, fault, culprit, folder):
    folder.mkdir()
    with pytest.raises((RankError, ValueError)) as caught:
        launch(train, 3, mode, fault, culprit, folder, timeout=TIMEOUT)
    return caught.value, time.time()


def test_a_fault_ends_the_job_in_time_and_names_the_rank(tmp_path, subtests):
    with ThreadPoolExecutor(len(CASES)) as pool:  # Together, since they mostly wait.
        jobs = {name: pool.submit(outcome, *case[:3], tmp_path / name) for name, case in CASES.items()}
    for name, (_, fault, _, message) in CASES.items():
        with subtests.test(name):
            error, ended = jobs[name].result()
            assert str(error).startswith(message)
            assert isinstance(error, ValueError if fault is complain else RankError)
            allowed = PROMISE + TIMEOUT * (fault in (hang, freeze))
            assert ended - float((tmp_path / name / "began").read_text()) < allowed
            processes = [int(file.stem) for file in (tmp_path / name).glob("*.pid")]
            assert len(processes) == 3
            for process in processes:
                with pytest.raises(ProcessLookupError):
                    os.kill(process, 0)


def joined(rank, port, mode, fault, culprit, folder):
    """A rank that nothing supervises, with the environment that torchrun would give it."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        with ff.distributed.join(TIMEOUT):
            train(mode, fault, culprit, folder)
    except RankError as error:
        (folder / f"{rank}.txt").write_text(str(error))


def unsupervised(mode, fault, culprit, folder):
    """The exit status of each rank."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = (free.getsockname()[1], mode, fault, culprit, folder)
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=joined, args=(rank, *arguments)) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def test_without_a_launcher_the_ranks_name_the_fault_and_end_by_themselves(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        stuck = pool.submit(unsupervised, pipeline, hang, 2, tmp_path / "stuck")
        dead = pool.submit(unsupervised, pipeline, die, 2, tmp_path / "dead")
    assert stuck.result() == [0, 0, 1] and dead.result() == [0, 0, -signal.SIGKILL]
    for rank in (0, 1):  # Rank 0 only ever waits for rank 1.
        assert (tmp_path / "stuck" / f"{rank}.txt").read_text().startswith("rank 2 got stuck")
        assert (tmp_path / "dead" / f"{rank}.txt").read_text() == "rank 2 died or froze"


def test_the_host_of_the_store_stays_until_the_others_have_read_the_verdict(monkeypatch):
    monkeypatch.setattr(_membership, "_ROLL_CALL", 200)
    store = dist.HashStore()
    host, other = (_membership._Watchdog(store, rank, 2, TIMEOUT, hosts=rank == 0) for rank in (0, 1))
    host.start()
    assert host.conclude("rank 0 raised") == "rank 0 raised"
    host.left.set()
    host.join(0.5)
    assert host.is_alive()
    other.start()
    assert other.conclude(None) == "rank 0 raised"
    other.left.set()
    host.join(100)
    assert not host.is_alive()


def uneven_steps():
    running = Pipeline(plain(), [3, 4], cross_entropy, delayed())
    for x, _, labels in vectors(5 - dist.get_rank()):
        running.step(x, labels)
    running.drain()


def test_ranks_that_disagree_on_the_number_of_steps_say_so():
    with pytest.raises(ValueError, match="same number of steps"):
        launch(uneven_steps, 2)


def test_join_and_launch_check_their_setting(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="expected torchrun"), ff.distributed.join():
        pass
    with pytest.raises(ValueError, match="positive, finite timeout"):
        launch(print, 2, timeout=0)
    with pytest.raises(ValueError, match="at most 256"):
        launch(print, 100_000)
