"""Benchmarks: Sennit, its peers and the hardware's floor, timed alike in one run.

Each op has a package, whose `suite` the command line runs. The modules here know nothing of any one op.
"""
