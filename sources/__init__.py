"""Input discovery and readers."""
