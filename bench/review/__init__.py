"""Looking at what a classifier got wrong."""
