"""A lab's own folder or table as a dataset: finding its labels, patients, split and masks."""
