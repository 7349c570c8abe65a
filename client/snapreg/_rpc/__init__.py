"""Talking to the registry: transport, retries, the lease and claims. It knows nothing of files."""
