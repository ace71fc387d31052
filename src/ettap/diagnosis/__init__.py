"""A diagnosis: its steps, and the further builds that look closer at a fault."""
