"""`sennit bench linear`."""
