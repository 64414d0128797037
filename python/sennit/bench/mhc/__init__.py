"""The mHC boundary: `sennit bench mhc`, `mhc-cast`, `mhc-sweep` and `mhc-host`."""
