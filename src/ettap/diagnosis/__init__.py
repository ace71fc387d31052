"""The steps of a diagnosis, and the searches that take more builds."""
