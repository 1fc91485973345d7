"""The workloads and timing behind `fewfire bench` and benchmarks/. Not public.

It uses only the public API, because `python -m benchmarks revision` copies it into older revisions.
"""

from fewfire.bench.comparison import compare as compare
from fewfire.bench.timing import machine as machine
from fewfire.bench.workloads import Workload as Workload
