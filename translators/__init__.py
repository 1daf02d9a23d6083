"""Ready translators."""
