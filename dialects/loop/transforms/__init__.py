"""The passes of the loop level, other than fusion."""
