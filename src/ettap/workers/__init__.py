"""Work that may crash or hang is done in another process."""
