"""Real processes on the loopback interface. The checks themselves are in `on_ranks`."""

import pytest

from tests.distributed import on_ranks
from tests.distributed.cases import launch


@pytest.mark.parametrize(
    ("ranks", "names"), [(2, list(on_ranks.CHECKS)), (4, on_ranks.ON_FOUR)], ids=["2", "4"]
)
def test_every_check_passes_on_every_rank(ranks, names, subtests):
    outcomes = launch(on_ranks.run, ranks, names)
    for name in names:
        with subtests.test(name):
            failures = [f"rank {rank}: {own[name]}" for rank, own in enumerate(outcomes) if own[name]]
            assert not failures, failures[0]
