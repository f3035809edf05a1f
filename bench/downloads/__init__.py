"""Fetching public datasets."""
