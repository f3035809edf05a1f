"""The built-in protocols, installed as `bench.protocols`."""
