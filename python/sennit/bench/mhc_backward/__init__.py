"""Training through the mHC boundary: `sennit bench mhc-backward`."""
