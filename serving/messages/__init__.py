"""What the host and an engine's interpreter say to each other. It needs only the standard library."""
