"""`ettap setup arm`: the one place where ettap downloads and installs anything."""
