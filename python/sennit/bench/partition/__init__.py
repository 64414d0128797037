"""A routed backward pass: `sennit bench partition`."""
