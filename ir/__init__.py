"""The model as a graph, and the words for laying it out over devices."""
