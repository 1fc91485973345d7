"""What a model costs for each step, in memory and in time."""

from dataclasses import dataclass, replace

_HEADROOM = 1.25  # On the measured length of the lists, which varies along a sequence.
_REUSE = 1.25  # An allocator hands the buffers of one chunk to the next, and rounds them up so that they fit.
_SHARES_BUFFERS = 0.6  # It may not hand a buffer to a request for less than this share of it.
_STORED_ENTRY = 8  # An index and a value.
_FULL_STEPS = 4  # A short span varies more, so allow it this many steps with every unit listed.


@dataclass(frozen=True)
class Costs:
    """Bytes, unless they are entries."""

    fixed: float  # Scratch, and a few working states.
    weights: float  # They exist already, and count only on a device that must hold them too.
    gradients: float  # Of the weights.
    snapshot: float
    step: float  # For each step of the span that is being backpropagated, without its event lists.
    entries: float  # Listed by all layers in one step.
    slots: float  # The entries of one step if every unit were listed.
    entry: float  # For each of those entries.
    weight_scratch: float = 0  # Copies of the weights, and partial sums of their gradients.
    block_step: float = 0  # Scratch for each step of a block, of which a layer has one at a time.
    block_steps: float = 0
    output: float = 0  # For each step of the whole sequence: a dense output and its gradient.
    output_entries: float = 0  # The entries of one step that are output, and so last for the whole sequence.
    input_gradient: float = 0  # For each step of the whole sequence.
    saved_step: float = 0  # The part of `step` that is tensors saved for the backward pass.
    graph_step: float = 0  # The part that is autograd's nodes.
    saved_call: float = 0  # Likewise, of what a call keeps whatever its length.
    graph_call: float = 0

    def allowed_entries(self, steps: int) -> float:
        return min(self.entries * _HEADROOM * steps + self.slots * _FULL_STEPS, self.slots * steps)

    def allowed_output(self, steps: int) -> float:
        return self.output_entries * _HEADROOM * steps

    def plain(self, steps: int) -> float:
        return self.span(steps) + self.input_gradient * steps

    def span(self, steps: int) -> float:
        """One forward and backward pass over so many steps."""
        scratch = self.fixed + self.weight_scratch + self.block_step * min(steps, self.block_steps)
        return self.gradients + self.step * steps + self.entry * self.allowed_entries(steps) + scratch

    def chunked(self) -> "Costs":
        """Chunks reuse one another's buffers, so each buffer ends up as large as its largest use."""
        return replace(self, entry=self.entry * _REUSE, step=self.step * _REUSE)

    def remainder(self, chunk: int, steps: int) -> float:
        """A short last chunk takes buffers of its own, beyond what `chunked` allows for."""
        left = steps % chunk if steps > chunk else 0
        return self.step * max(left - (_REUSE - 1) * chunk, 0) if left < _SHARES_BUFFERS * chunk else 0

    def tape(self, steps: int) -> float:
        """What the backward pass of one call needs."""
        return self.saved_call + self.saved_step * steps + _STORED_ENTRY * self.allowed_entries(steps)

    def lasting(self, steps: int) -> float:
        return (self.output + self.input_gradient) * steps + self.entry * self.allowed_output(steps)


@dataclass(frozen=True)
class Timing:
    """Seconds to advance, and to run forward and backward, for each step and for each call."""

    advance_step: float
    advance_call: float
    reverse_step: float
    reverse_call: float

    def advance(self, steps: int, calls: int = 1) -> float:
        return self.advance_step * steps + self.advance_call * calls

    def reverse(self, steps: int, calls: int = 1) -> float:
        return self.reverse_step * steps + self.reverse_call * calls
