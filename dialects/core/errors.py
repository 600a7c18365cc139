"""The errors that Stepwell raises on purpose."""


class StepwellError(RuntimeError):
    """Something that Stepwell cannot do. The message names the cause."""


class IRError(StepwellError):
    """IR that breaks a rule of its dialect, or text that is not IR."""

    def __init__(self, message: str, culprit: object = None) -> None:
        super().__init__(message)
        self.culprit = culprit
        """The op that is wrong, if one is."""

    def __reduce__(self) -> tuple[object, ...]:
        """A worker sends its error back, and an op cannot travel."""
        return type(self), self.args, vars(self) | {"culprit": None}


MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
"""What an op's rules raise when its fields make so little sense that no rule has a message for it."""


def malformed(name: str, error: Exception) -> str:
    return f"{name}: its operands and attributes do not fit together ({type(error).__name__}: {error})"


def explained(error: BaseException) -> str:
    """An error with its notes, for callers that would drop those."""
    kind = "" if isinstance(error, StepwellError) else f"{type(error).__name__}: "
    return "\n".join([f"{kind}{error}", *getattr(error, "__notes__", ())])
