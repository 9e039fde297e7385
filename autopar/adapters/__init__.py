"""Plans for scripts that keep their own loop, or a trainer's."""
