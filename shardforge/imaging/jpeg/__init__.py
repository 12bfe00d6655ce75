"""Decoding regions of baseline JPEGs, and encoding them. The arithmetic is libjpeg's, so pixels and bytes are too."""
