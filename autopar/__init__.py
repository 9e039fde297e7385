"""Automatic parallelism for unmodified PyTorch models."""
