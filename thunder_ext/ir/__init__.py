"""A region as data: the record of its `FusionDefinition`, and the terms in which that is rearranged."""
