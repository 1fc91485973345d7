"""The workloads and timing behind `fewfire bench` and benchmarks/. Not public.

It uses only the public API, because `python -m benchmarks revision` copies it into older revisions.
"""
