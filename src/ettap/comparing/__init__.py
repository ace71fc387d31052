"""`ettap.diff`: two reports, recordings or bare programs."""
