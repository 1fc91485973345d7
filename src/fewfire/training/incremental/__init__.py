"""Teaching a trained run new classes."""
