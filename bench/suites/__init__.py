"""Suites: TOML files that fix the datasets, backbones, tile size and budget."""
