"""The workloads and timing behind `fewfire bench` and the scripts in benchmarks/. Not public."""
