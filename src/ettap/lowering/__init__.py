"""From the user's question to programs that run."""
