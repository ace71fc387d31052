"""Graph passes and queries. Nothing here knows a backend."""
