"""From image files to tile stores and splits."""
