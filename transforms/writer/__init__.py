"""Writes a pool from rows that the caller has in memory. Nothing here imports Beam."""
