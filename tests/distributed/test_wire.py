import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewfire.distributed._wire import decode, encode
from fewfire.events import from_mask, lists


@given(
    st.tuples(st.integers(0, 3), st.integers(0, 2), st.sampled_from([1, 255, 256, 65_536, 70_000])),
    st.sampled_from([0.0, 0.001, 1.0]),
    st.sampled_from([(0, 1), (0, 1, 2.5), (1, float("nan"))]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.booleans(),
)
def test_events_arrive_whole_with_their_listed_zeros(shape, share, choices, dtype, requires_grad):
    dense = torch.tensor(choices, dtype=dtype)[torch.randint(len(choices), shape)].requires_grad_(
        requires_grad
    )
    events = from_mask(dense, torch.rand(shape) < share)
    arrived = decode(encode(events))
    assert (arrived.shape, arrived.requires_grad) == (events.shape, requires_grad)
    torch.testing.assert_close(lists(arrived), lists(events), rtol=0, atol=0, equal_nan=True)


def test_tensors_and_containers_arrive_whole():
    tensors = [
        torch.arange(12).view(3, 4).T,
        torch.tensor(2.5),
        torch.zeros(0, 3),
        torch.ones(()).expand(1),
        torch.arange(9.0)[::2],
        torch.tensor([True, False]),
    ]
    arrived = decode(encode({0: (tensors, None), "text": ["tensor", 1.5, True]}))
    assert arrived["text"] == ["tensor", 1.5, True] and arrived[0][1] is None
    torch.testing.assert_close(arrived[0][0], tensors, rtol=0, atol=0)


def test_a_spike_costs_two_bytes_and_a_bit():
    events = from_mask(torch.ones(100, 8, 1000), torch.rand(100, 8, 1000) < 0.05)
    assert len(encode(events)) < 2.125 * len(lists(events).values) + 2 * 800 + 200


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="got set"):
        encode([{1}])
