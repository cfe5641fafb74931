"""The files of a run, and who may write or remove them."""
