"""What `reshard` does to samples before it places them: map, split, tokenize and pack, and then the choice of a rank.

The results are ordinary samples, so nothing after `reshard` knows of these operations. Start at `recipe.py`.
"""
