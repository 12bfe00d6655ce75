"""The stages of decoding a region of a baseline JPEG. Their arithmetic is libjpeg's, so the pixels are too."""
