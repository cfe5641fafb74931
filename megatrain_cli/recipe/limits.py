"""Limits far above any real recipe, so that a wrong or runaway file is refused quickly."""

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # with aliases expanded
MAX_REFERENCES = 100
MAX_REFERENCE_CHARACTERS = 10_000  # of one value, with its references filled in
