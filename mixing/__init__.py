"""Weights, quotas and the arithmetic order of the mixed stream."""
