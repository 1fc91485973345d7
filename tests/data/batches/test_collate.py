import functools
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fewfire import Events
from fewfire.data import collate
from tests.data.writers import EVENT, counted, frames_of, random_events


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 5), st.floats(0, 1))
def test_events_and_dense_samples_pad_alike(lengths, width, activity):
    samples = [torch.randn(n, width) * (torch.rand(n, width) < activity) for n in lengths]
    expected = torch.zeros(max(lengths), len(lengths), width)
    for index, sample in enumerate(samples):
        expected[: len(sample), index] = sample
    dense = collate([(sample, index) for index, sample in enumerate(samples)])
    sparse = collate([(Events.from_dense(sample[:, None]), index) for index, sample in enumerate(samples)])
    assert torch.equal(dense.x, expected) and torch.equal(sparse.x.to_dense(), expected)
    for batch in dense, sparse:
        assert batch.lengths.tolist() == lengths and batch.labels.tolist() == list(range(len(lengths)))


class LikeTonic:
    sensor_size = (8, 8, 2)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        events = random_events(index, duration=20_000 * (index + 1))[["x", "y", "p", "t"]]
        return events.astype([("x", "i2"), ("y", "i2"), ("p", "?"), ("t", "i8")]), np.uint16(index)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_event_arrays_go_through_a_loader_with_workers():
    data = LikeTonic()
    batches = functools.partial(collate, sensor=data.sensor_size, dt=5000)
    seen = []
    for x, lengths, labels in DataLoader(data, batch_size=2, num_workers=2, collate_fn=batches):
        for b, label in enumerate(labels.tolist()):
            expected = counted(data[label][0], 8, 5000)
            assert lengths[b] == len(expected) and labels.dtype == torch.int64
            np.testing.assert_array_equal(x.to_dense()[: len(expected), b], expected)
            seen.append(label)
    assert seen == list(range(5))


def test_a_cochlea_with_one_polarity_ignores_it():
    events = np.array([(1_200_000, 699, 1)], [("t", int), ("x", int), ("p", int)])
    x = collate([(events, 0)], sensor=(700, 1, 1), dt=4000).x
    assert x.shape == (301, 1, 700) and x.to_dense().nonzero().tolist() == [[300, 0, 699]]


def test_frames_are_flattened_in_the_order_of_binned_events():
    events = random_events()
    frames = counted(events, 8, 10_000).reshape(-1, 2, 8, 8).astype(np.int16)
    binned = collate([(events, 0)], sensor=(8, 8, 2), dt=10_000).x.to_dense()
    assert torch.equal(collate([(frames, 0)]).x, binned)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([], [0]),
        ([7], [1]),
        ([25, 3, 14, 4], [2, 1, 1]),
        ([9, 10, 20], [1, 1, 1]),
        ([0, 29, 29], [1, 0, 2]),
    ],
    ids=["none", "one", "unsorted", "on an edge", "last instant"],
)
@pytest.mark.parametrize("t0", [0, 1_700_000_000_000_000])
def test_binning_keeps_every_event_in_its_step(times, expected, t0):
    events = np.array([(t + t0, 0, 0, 0) for t in times], EVENT)
    x = collate([(events, 0)], sensor=(1, 1, 2), dt=10, t0=t0).x
    assert frames_of(x).sum(1).tolist() == expected


def test_cropping_is_reported_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for seed in range(3):
            events = random_events(seed)
            x = collate([(events, 0)], sensor=(8, 8, 2), dt=10_000, steps=4).x
            np.testing.assert_array_equal(frames_of(x), counted(events, 8, 10_000, steps=4))
    assert ["cropped" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "at least one"),
        ([(torch.zeros(2, 3), 0), (torch.zeros(2, 4), 0)], {}, "one number of units"),
        ([(torch.zeros(2, 3), 0), (random_events(), 0)], {}, "one kind"),
        ([(torch.zeros(2, 3), "cat")], {}, "labels to be numbers"),
        ([(Events.from_dense(torch.ones(2, 2, 3)), 0)], {}, r"\[steps, 1, N\]"),
        ([(random_events(), 0)], {}, "need a sensor size"),
        ([(random_events(), 0)], {"sensor": (4, 8, 2), "dt": 1000}, "outside the sensor"),
        ([(random_events(), 0)], {"sensor": (8, 8, 2), "dt": 0}, "positive dt"),
        ([(random_events(), 0)], {"sensor": (8, 8, 2), "dt": 1e-5}, "check the time unit"),
    ],
)
def test_mistakes_are_named(samples, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collate(samples, **options)
