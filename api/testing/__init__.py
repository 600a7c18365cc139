"""Tests for a pass: random programs, a check of every step against eager, and text tests.

`from stepwell.testing import strategies` gives `strategies.programs`, and needs hypothesis.
"""

from stepwell.debugging.steps import WrongStep
from stepwell.testing.files import check_file
from stepwell.testing.levels import check_levels
from stepwell.testing.programs import Input, Program
from stepwell.testing.usages import Call, Usage, check_usage

__all__ = ["Call", "Input", "Program", "Usage", "WrongStep", "check_file", "check_levels", "check_usage"]
