"""From flags, `FLEET_*` variables and a YAML file to checked settings."""
