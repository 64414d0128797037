"""The collectives: `sennit bench comm`."""
