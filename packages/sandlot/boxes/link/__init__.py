"""Talking to the guest, the program that stays running in a box."""
