"""Several processes: the figures of pipelines and sharded layers in docs/how-it-works."""
