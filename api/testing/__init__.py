"""Random programs, and a check that names the first step of the compiler to get one wrong."""
