"""The pydantic model of all settings, and a reader for each configuration file format."""
