"""A fault as a folder and a bug report, for someone who has neither the model nor ettap."""
