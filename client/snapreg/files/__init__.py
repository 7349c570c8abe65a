"""The upkeep of a root: `importing`, `verification` and `collection`."""
