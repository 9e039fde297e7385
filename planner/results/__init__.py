"""What a search found, and its folder."""
