"""Models whose converted state dicts, with an input and its output, version 0.1 saved in version1/."""

import nir
import numpy as np
import snntorch as snn
import torch
from torch import nn

from fewfire.interop import from_nir, from_snntorch


def snntorch():
    def leaky(*shape, **options):
        return snn.Leaky(torch.rand(shape), 0.02, **options)

    blocks = (
        nn.Conv2d(2, 3, 3, padding=1),
        leaky(3, 1, 1),
        nn.AvgPool2d(2),
        nn.Conv2d(3, 2, 1),
        nn.MaxPool2d(2),
    )
    head = leaky(learn_beta=True), nn.Flatten(), nn.Linear(8, 5), leaky(5), nn.Linear(5, 3)
    return from_snntorch(blocks, head, shape=(2, 8, 8))


def graph():
    def draw(*shape):
        return torch.rand(shape).numpy()

    nodes = [
        nir.Conv2d((8, 8), draw(2, 2, 3, 3) - 0.4, 1, 0, 1, 1, draw(2) / 9),
        nir.IF(r=draw(2, 6, 6) + 0.5, v_threshold=np.ones((2, 6, 6))),
        nir.SumPool2d(np.array([3, 3]), np.array([3, 3]), np.array([0, 0])),
        nir.Flatten({"input": np.array([2, 2, 2])}, 0, -1),
        nir.Affine(draw(3, 8), draw(3)),
    ]
    return from_nir(nir.NIRGraph.from_list(*nodes), dt=1)
