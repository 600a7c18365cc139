"""The call that `inspect` and `diagnose` are given."""

from stepwell.dialects.core.errors import StepwellError


def check_call(fn: object, args: object) -> None:
    if not callable(fn):
        raise StepwellError(f"fn must be a function or a module, not a {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise StepwellError(f"args must be a tuple of arguments, such as (x,), not a {type(args).__name__}")
