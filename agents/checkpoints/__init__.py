"""State trees, and the archive that holds them. docs/reference/formats.md describes the format."""
