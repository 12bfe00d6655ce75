"""Pixels in and out of bytes: codecs, seekable JPEG and resampling."""
