"""What the providers on this machine share."""
