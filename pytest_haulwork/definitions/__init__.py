"""From YAML files to frozen models that know their file and line."""
