"""The host's side of `box.python`. The program that it talks to is in `keeper/kernel`."""
