"""Microbenchmarks of the devices at hand."""
