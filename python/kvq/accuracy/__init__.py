"""Measures what a cache format costs a model. `python -m kvq.accuracy` is the command."""
