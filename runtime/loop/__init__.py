"""Training loops on top of the Engine."""
