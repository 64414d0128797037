"""`sennit bench moe`."""
