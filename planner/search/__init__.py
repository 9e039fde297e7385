"""Proposes candidates and scores them."""
