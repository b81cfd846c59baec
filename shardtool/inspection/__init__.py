"""`inspect`: finding the trouble before training does. Start at `command`."""
