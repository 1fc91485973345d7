"""What to train: the settings, their TOML files, the built-in recipes, and the model that one describes."""
