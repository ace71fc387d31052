"""What the given calls cannot show, and the calls that ettap adds so that they can."""
