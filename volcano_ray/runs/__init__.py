"""The run folder: its format, its identity, and resuming."""
