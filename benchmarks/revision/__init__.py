"""The working tree beside a git revision."""
