"""Each system under test: how to start it on loopback, and its way of doing each piece of work.

A system is a context manager with `pids`, and with those of these methods that it can offer:
`lookup`, `write`, `list_run`, `lookup_many` and `register_many`. One that can serve many
callers also has `caller()`, an async context manager for an object with `lookup` and `write`.
"""
