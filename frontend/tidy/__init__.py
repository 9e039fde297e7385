"""From a recorded list of ops to a Graph's blocks."""
