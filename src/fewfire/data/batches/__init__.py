"""Serves stored samples: augments them, pads them into batches, and saves them."""
