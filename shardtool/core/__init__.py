"""What every layer uses: errors, limits, arguments, locations and arithmetic on arrays."""
