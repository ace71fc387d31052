"""Where programs run: this machine's runtime, a runner, a phone or a simulator."""
