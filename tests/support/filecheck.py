"""Text tests of passes, with the `# PASS:` and `# CHECK:` lines that `stepwell opt --check` obeys."""

from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.verifier import verify
from stepwell.text import filecheck


def run_passes(text, manager):
    """The module after the passes that its text names."""
    module, names = parse_module(text), filecheck.named_passes(text, "the file")
    assert names, "the file has no `# PASS:` line"
    for name in names:
        manager.passes[name].run(module)
        verify(module)
    return module


def check_output(text, output):
    filecheck.check_output(text, output, "the file")
