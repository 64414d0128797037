"""The boundary by other kernels than Sennit's. Each loads its packages only when it is timed."""
