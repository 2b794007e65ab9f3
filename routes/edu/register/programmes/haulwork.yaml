# A row for each programme of each school, for two school years.
depends: [edu.register.schools]

actions:
  - do: restapi
    api_source:
      api: register
      path: /years/{{ year }}/programmes
      retry: 2
    repeat:
      - params: {year: 2025}
      - params: {year: 2026}
    repeat_index: {mode: override}

  - do: json
    origin: {type: task, file: unprocessed_files.json, file_is_index: true}
    extract: programmes[]
    pkcols: [year, school_id, code]
    cols:
      - {name: year, from: params, data: year, type: int}
      - {name: school_id, from: data, data: school, type: int}
      - {name: code, from: extract, data: code}
      - {name: title, from: extract, data: title.et}
      - {name: places, from: extract, data: places, type: int}

  - do: runsql
    file: tidy_titles.sql
