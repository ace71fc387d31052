"""Runners: programs that run a .pte for ettap, on this machine or on a phone."""
