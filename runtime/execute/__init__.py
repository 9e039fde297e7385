"""Runs a Program on one rank."""
