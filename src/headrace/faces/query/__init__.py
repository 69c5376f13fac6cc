"""The pull face."""
