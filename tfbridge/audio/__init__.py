"""Sound files: checking, decoding and resampling."""
