"""What the public modules share. Importing this package imports no PyTorch."""
