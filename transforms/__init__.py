"""Beam transforms over Arrow record batches, one for each stage of a build."""
