"""Records one forward pass on fake tensors."""
