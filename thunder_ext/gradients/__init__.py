"""The backward of one call. `choose` picks among the ways, each of which has a module."""
