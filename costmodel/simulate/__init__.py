"""Times a Program, from one op up to a whole step."""
