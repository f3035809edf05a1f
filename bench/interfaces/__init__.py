"""What a plug-in implements."""
