"""A call as part of a `FusionDefinition`: translators, checkers and references."""
