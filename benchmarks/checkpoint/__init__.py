"""Long sequences: the figures of docs/checkpointing.md."""
