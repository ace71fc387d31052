"""The user's model before lowering: exported, quantized, and with its inputs."""
