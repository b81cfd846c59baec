"""`inspect`: finding the trouble before training does."""

from shardtool.inspection.command import inspect
from shardtool.inspection.results import Bin, Inspection, ShownSample, Staging, Steps, StepSample

__all__ = ["Bin", "Inspection", "ShownSample", "Staging", "StepSample", "Steps", "inspect"]
