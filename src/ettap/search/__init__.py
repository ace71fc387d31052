"""From a failing model to the least that fails, a fix, and a bug report."""
