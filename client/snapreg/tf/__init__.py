"""snapreg for TensorFlow."""
