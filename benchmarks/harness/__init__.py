"""Running, measuring and reporting. No numpy or pyarrow here: sharing their pages would lower the measured PSS."""
