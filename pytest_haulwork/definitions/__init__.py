"""A project's YAML files as models that know their file and line. A run shares them, so nothing may change one."""
