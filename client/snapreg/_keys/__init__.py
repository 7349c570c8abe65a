"""Values, code and input files become a key."""
