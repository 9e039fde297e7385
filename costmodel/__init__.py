"""What the hardware does, and what a program costs on it."""
