# The plugin itself is loaded through its entry point. Listing it here as well would register it twice.
pytest_plugins = ["pytester"]
