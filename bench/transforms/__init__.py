"""Transforms of whole batches (B, C, H, W) on their own device. Random ones draw for each tile."""
