"""Global batches, of which a rank may read only its rows."""
