"""Holds a plan against one device, and against its own Program."""
