"""What the commands other than `build` do. Nothing here prints: each returns a report that is text or JSON."""
