"""Building a model without its weights."""
