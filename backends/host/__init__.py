"""The host program as native code. `walk.py` emits its control flow, for Python to call or for C."""
