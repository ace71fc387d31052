"""Keeps upstream's warnings out of a benchmark's table."""

import logging
import warnings


def be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
