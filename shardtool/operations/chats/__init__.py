"""Turning a chat into token ids, and a mask of those that the assistant wrote. Start at `turns.py`."""
