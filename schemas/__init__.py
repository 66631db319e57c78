"""The job file, stored metadata, schemas and errors."""
