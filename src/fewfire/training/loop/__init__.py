"""How a model is trained: its epochs, its updates and the checks on both."""
