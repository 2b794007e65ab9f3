"""Views of the results: terminal text, annotations, HTML and JSON."""
