"""Checks a machine with small built-in jobs. It needs no library but torch and NumPy."""
