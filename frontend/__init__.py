"""From the user's code to a Graph: the job, its lazy start, and capture."""
