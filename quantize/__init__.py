"""Codecs: fitting them, packing with them and measuring what they lose."""
