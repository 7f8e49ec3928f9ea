"""What a model's keys and values are like, and the parameters of a format that follow from it."""

from kvq.calibration.file import Calibration
from kvq.calibration.layer import LayerStatistics, Rope, SideStatistics
from kvq.calibration.tuning import TunedLayer, tune

__all__ = ["Calibration", "LayerStatistics", "Rope", "SideStatistics", "TunedLayer", "tune"]
