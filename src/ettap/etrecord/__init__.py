"""Describe a lowered program: which node each instruction puts out."""
