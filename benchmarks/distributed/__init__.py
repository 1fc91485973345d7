"""Several processes: the figures of docs/pipeline.md and docs/sharding.md."""
