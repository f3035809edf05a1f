"""From a request to records, by way of cached steps."""
