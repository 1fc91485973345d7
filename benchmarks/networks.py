"""The spiking networks that several benchmarks time."""

import dataclasses

from fewfire.bench.workloads import Workload

SMALL, LARGE = Workload((700, 256, 256)), Workload((700, 512, 512))
SINGLE = dataclasses.replace(SMALL, batch=1)
NMNIST = Workload((2312, 978, 978, 976), steps=100, batch=48, input_rate=0.01, recurrent=False)
NMNIST_CUTOFF = dataclasses.replace(NMNIST, surrogate="cutoff")
ADAPTIVE = Workload((140, 360, 360), input_rate=0.15, rate=0.05, adaptive=True)
