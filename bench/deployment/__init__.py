"""Encoders and classifiers outside the benchmark."""
