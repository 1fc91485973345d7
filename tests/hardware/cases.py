from dataclasses import replace

import numpy as np

from fewfire.hardware import Config, Workload, compute

# No size is a power of two or a multiple of another, and the prefetcher is shorter than some latencies.
SMALL = Config(lanes=3, rows=11, columns=7, entries=70, gradient_words=41, prefetch=6)


def with_lists(workload, listed):
    listed = np.array(listed, bool)
    return replace(workload, listed=listed, deltas=workload.deltas * listed)


def constant(weight, delta, gradient, shift, rows=4, steps=2):
    return Workload(
        weight=np.full((rows, 7), weight, np.int16),
        deltas=np.full((steps, 7), delta, np.int16),
        listed=np.ones((steps, 7), bool),
        gradients=np.full((steps, rows), gradient, np.int16),
        shifts=(shift,) * 3,
    )


CORNERS = {
    "one value": Workload.random(1, 1, 1, sparsity=0),
    "every step empty": Workload.random(5, 4, 3, sparsity=1),
    "every step full": Workload.random(11, 7, 2, sparsity=0),
    "empty and full steps": with_lists(
        Workload.random(7, 5, 6, sparsity=0), np.repeat([[0], [1], [0], [0], [1], [0]], 5, 1)
    ),
    "one block, so each beat needs the last one's sum": Workload.random(3, 7, 8, sparsity=0.4),
    "one column, again and again": with_lists(Workload.random(4, 3, 6, sparsity=0), [[0, 1, 0]] * 6),
    "inputs known in advance": Workload.random(10, 7, 9, sparsity=0.7, inputs=3),
    "no recurrence": Workload.random(8, 6, 5, sparsity=0.7, inputs=6),
    "listed zeros": Workload.random(5, 4, 3, sparsity=0.7).dense(),
    "some values saturate": replace(Workload.random(7, 5, 5, sparsity=0.3), shifts=(14, 15, 14)),
    "the largest sums saturate": constant(-32768, -32768, -32768, shift=0),
    "the smallest sums saturate": constant(-32768, 32767, 32767, shift=0),
    "the largest sums do not wrap": constant(-32768, -32768, -32768, shift=31, rows=3, steps=10),
    "ties": constant(1, -1, 1, shift=1),
}


def assert_bit_exact(workload, results):
    for name, value in compute(workload)._asdict().items():
        np.testing.assert_array_equal(getattr(results, name), value, err_msg=name, strict=True)
