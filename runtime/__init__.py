"""Lowers a graph and a plan to a program for each rank, and executes it."""
