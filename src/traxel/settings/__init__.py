"""Settings: small frozen dataclasses that check their own values and show as flat keyword arguments."""
