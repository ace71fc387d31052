"""A question about a recording, checked and made ready; and the builds that it needs."""
