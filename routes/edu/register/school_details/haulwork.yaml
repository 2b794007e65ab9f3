# The latest inspection of each school. A school that was never inspected answers 404.
depends: [edu.register.schools]

actions:
  - do: restapi
    api_source:
      api: inspectorate
      path: /schools/{{ school }}/inspection
      retry: 2
    repeat_sql:
      file: schools.sql
      mapping: {school: 1}
    continue_on_error: true
    repeat_index: {mode: override}

  - do: json
    origin: {type: task, file: unprocessed_files.json, file_is_index: true}
    pkcols: [school_id]
    cols:
      - {name: school_id, from: params, data: school, type: int}
      - {name: pupils, from: data, data: pupils.total, type: int}
      - {name: score, from: data, data: score, type: decimal}
      - {name: accessible, from: data, data: accessible, type: bool}
