"""The built-in methods, installed as `bench.methods`."""
