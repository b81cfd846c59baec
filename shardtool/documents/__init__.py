"""The typed, versioned files that shardtool keeps: index, manifest, reader state and staged layout."""
