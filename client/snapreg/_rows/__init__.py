"""Rows, kept as Arrow files in parts. `making` and `reading` load pyarrow only on use."""
