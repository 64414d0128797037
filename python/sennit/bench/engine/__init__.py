"""`sennit bench engine`: whole steps of a model in vLLM, stock and with the plugin."""
