"""An exported model as an object file and a header, for a program in C with no Python and no libtorch."""
