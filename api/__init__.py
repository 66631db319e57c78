"""Quantized, pre-mixed training shards."""
