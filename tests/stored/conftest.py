from pack.conftest import own_settings, sennit

__all__ = ["own_settings", "sennit"]
