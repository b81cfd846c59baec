"""What each rank reads at each step: its place in the job, the order of each epoch, and a saved position."""
