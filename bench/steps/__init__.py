"""The steps of a run, from opening a dataset to a record."""
