"""A deployed model: the time of a step in a stream, and the spotter on a Cortex-M4."""
