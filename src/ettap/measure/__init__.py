"""From a record and its traces to evidence."""
