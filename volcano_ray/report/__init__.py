"""Looking at results: a run's report, and attention maps."""
