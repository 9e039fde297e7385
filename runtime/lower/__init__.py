"""From a graph and a plan to a Program. Nothing here needs a process group."""
