"""`python -m stepwell`."""

from stepwell.cli import app

app(prog_name="stepwell")
