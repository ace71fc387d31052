"""The layer behind a crash, in few builds: see where the program stops, then try that alone."""
