"""Datasets as files: their keys, where they live, and how they are made and collected."""
