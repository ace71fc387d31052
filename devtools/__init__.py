"""All that follows lowering, one folder per step."""
