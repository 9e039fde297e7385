"""Which factor each op splits on each axis."""
