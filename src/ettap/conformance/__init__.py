"""Whether a backend works here, and whether it can be tapped truthfully."""
