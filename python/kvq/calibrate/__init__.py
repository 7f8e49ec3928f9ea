"""Measures a model's keys and values. `python -m kvq.calibrate` is the command."""

from kvq.calibrate.measure import calibrate

__all__ = ["calibrate"]
