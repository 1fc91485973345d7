"""Long sequences: their figures in docs/how-it-works."""
