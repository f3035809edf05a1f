"""Plans a run as a graph of steps, and runs it here, on several devices or as cluster jobs."""
