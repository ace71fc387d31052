"""`ettap.fix`: a search for a mix of precisions, and changes to the partitioners."""
