"""What a rank holds between steps: weights, gradients and the optimizer's state."""
