"""The headers that a client sends beside its token."""

# A random name. While a stream with it is open, the server knows that the process runs.
PROCESS_HEADER = "snapreg-process"
