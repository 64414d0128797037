"""FP8 GEMMs and casts: `sennit bench fp8`."""
