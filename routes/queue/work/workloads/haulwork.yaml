# What each workstation has reserved right now, so old rows are replaced.
actions:
  - do: restapi
    api_source:
      api: queue
      path: /stations/{{ station }}/reserved
      concurrency: 4
    repeat:
      - params: {station: 1}
      - params: {station: 2}

  - do: json
    origin: {file: unprocessed_files.json, file_is_index: true}
    extract: Jobs[]
    strategy: replace
    pkcols: [job_id]
    cols:
      - {name: job_id, from: extract, data: JobId, type: int}
      - {name: ticket_id, from: extract, data: TicketId, type: int}
      - {name: step, from: data, data: StepName}
      - {name: station, from: params, data: station, type: int}
