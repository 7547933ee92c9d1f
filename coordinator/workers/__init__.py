"""Which workers exist and which are well."""
