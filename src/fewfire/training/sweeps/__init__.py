"""Many ordinary runs of one recipe, side by side, and what they show together."""
