"""The description of a lowered program, as an ETRecord: which node each instruction puts out."""
