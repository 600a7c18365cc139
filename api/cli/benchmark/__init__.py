"""`stepwell bench`: real architectures, timed in eager, with Inductor and with Stepwell."""
