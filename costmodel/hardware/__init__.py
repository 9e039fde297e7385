"""A cluster profile, and the formulas that time kernels and collectives."""
