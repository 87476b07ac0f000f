"""The default box's /etc and /var: the host's installed packages, without the host's own settings.

Only `base_layer` imports this, and only when it builds a base.
"""
