"""The errors that Stepwell raises on purpose."""


class StepwellError(RuntimeError):
    """Something that Stepwell cannot do. The message names the cause."""


class IRError(StepwellError):
    """IR that breaks a rule of its dialect, or text that is not IR."""

    def __init__(self, message: str, culprit: object = None) -> None:
        super().__init__(message)
        self.culprit = culprit
        """The op that is wrong, if one is."""
