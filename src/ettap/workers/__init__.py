"""Worker processes for what may crash or hang, and the serializer that feeds them."""
