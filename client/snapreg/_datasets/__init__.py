"""The one path that every dataset takes: claim, build, seal, reuse."""
