- id: haulwork
  name: haulwork definitions
  description: Check every task's definition, route and test file.
  language: python
  entry: pytest routes -q -m haulwork_definition -p no:cacheprovider --noconftest -o addopts=
  files: ^(routes|ver|conf)/
  pass_filenames: false
