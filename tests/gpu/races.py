"""Holds interpreted kernels to the rule that makes them free of races, and to their buffers.

The interpreter has one thread, so a race never changes its results. But it sees every address. Between two
barriers, an address that a program writes may not be touched again, whichever thread would do so; and no
program may touch what another writes.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter


class Watch:
    """The accesses of one launch."""

    def __init__(self, tensors):
        self.bounds = np.array([(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors], np.uint64)
        self.program = None
        self.writers, self.readers = {}, {}  # A program by address; None for several.
        self.barrier()

    def barrier(self):
        self.read, self.written = set(), set()

    def access(self, program, pointers, mask, writes):
        if program != self.program:
            self.program = program
            self.barrier()
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = (active[:, None] >= self.bounds[:, 0]) & (active[:, None] < self.bounds[:, 1])
        assert inside.all(0).any(), "an access lies outside its buffer"
        addresses = set(active.tolist())
        assert not addresses & self.written, "race: an address was written since the last barrier"
        assert all(self.writers.get(a, program) == program for a in addresses), "race between programs"
        if writes:
            assert len(addresses) == len(active), "race: one store has two values for an address"
            assert not addresses & self.read, "race: an address was read since the last barrier"
            assert all(self.readers.get(a, program) == program for a in addresses), "race between programs"
            self.writers |= dict.fromkeys(addresses, program)
            self.written |= addresses
        else:
            self.readers |= {
                a: program if self.readers.get(a, program) == program else None for a in addresses
            }
            self.read |= addresses


@contextlib.contextmanager
def watching(arguments):
    watch = Watch([each for each in arguments if torch.is_tensor(each)])
    builder, patch_language, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    load, store = builder.create_masked_load, builder.create_masked_store

    def watched_load(pointers, mask, *rest):
        watch.access(builder.grid_idx, pointers, mask, writes=False)
        return load(pointers, mask, *rest)

    def watched_store(pointers, value, mask, *rest):
        watch.access(builder.grid_idx, pointers, mask, writes=True)
        return store(pointers, value, mask, *rest)

    def patch_once(function):  # Triton repeats this at each call within a kernel, which is most of its time.
        if (library := function.__module__.partition(".")[0]) not in patched:
            patched.add(library)
            return patch_language(function)

    hooks = {"create_masked_load": watched_load, "create_masked_store": watched_store}
    options = dataclasses.replace(builder.options, sanitize_overflow=False)  # As in a real launch.
    with (
        mock.patch.multiple(builder, **hooks, create_barrier=watch.barrier, options=options),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
    ):
        yield
