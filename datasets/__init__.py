"""The built-in datasets, installed as `bench.datasets`."""
