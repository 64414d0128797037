"""A patched model of transformers: `sennit bench model`."""
