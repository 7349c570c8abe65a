"""The HTTP edge: the dashboard, metrics and health."""
