"""Graph in, graph out. Nothing here knows a backend."""
