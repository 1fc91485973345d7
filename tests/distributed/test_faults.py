"""A job with a faulty rank ends, names that rank, and leaves no process behind."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import fewfire as ff
from fewfire.distributed import Pipeline, RankError
from tests.distributed.cases import cross_entropy, delayed, launch, plain, vectors

TIMEOUT = 4
PROMISE = 10  # Seconds beyond the timeout; see docs/distributed.md.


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
