"""The search for plans, and what it reports."""
