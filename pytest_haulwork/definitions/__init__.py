"""From YAML files to frozen models that know their file and line, and the rules that judge them."""
