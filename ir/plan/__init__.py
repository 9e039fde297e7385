"""A plan as data: the Strategy, the schedule, the cuts and the dist context."""
