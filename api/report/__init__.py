"""What `stepwell.inspect` and `stepwell.watch` give."""

from stepwell.report.records import Buffer, Candidate, Event, Fusion, Kernel, Separation, Split, Step
from stepwell.report.report import Report

__all__ = ["Buffer", "Candidate", "Event", "Fusion", "Kernel", "Report", "Separation", "Split", "Step"]
