- id: haulwork
  name: haulwork definitions
  description: Check every task's definition, route and test file, and that no deployed ver/ file has changed.
  language: python
  # The hook's environment has none of the project's packages, so it loads no Python file and no plugin of the project.
  entry: >-
    pytest -q -m haulwork_definition -p no:cacheprovider --noconftest --ignore-glob=*.py
    -o testpaths=routes -o addopts= -o required_plugins= -o filterwarnings=
  pass_filenames: false
  # pre-commit would pass over a commit that only deletes files.
  always_run: true
