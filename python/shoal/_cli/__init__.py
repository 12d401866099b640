"""The commands behind ``python -m shoal``."""
