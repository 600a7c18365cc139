"""Tests for a pass: random programs, a check of every step against eager, and text tests.

`from stepwell.testing import strategies` gives `strategies.programs`, and needs hypothesis.
"""

from stepwell.debugging.steps import WrongStep
from stepwell.testing.files import check_file
from stepwell.testing.levels import check_levels
from stepwell.testing.programs import Input, Program

__all__ = ["Input", "Program", "WrongStep", "check_file", "check_levels"]
