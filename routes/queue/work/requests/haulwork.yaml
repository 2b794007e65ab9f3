# A paged search whose filter travels in the body of a GET.
actions:
  - do: restapi
    api_source:
      api: queue
      path: /tickets/search
      body:
        Processes: ["{{ process }}"]
        States: [waiting, failed]
        Since: "{{ start_date }}"
      records_path: Tickets
      pagination: {type: page_number, page_param: pageNumber, limit_param: pageSize, limit: 100}
    repeat:
      - params: {process: 4}

  - do: json
    origin: {file: unprocessed_files.json, file_is_index: true}
    pkcols: [ticket_id]
    cols:
      - {name: ticket_id, from: data, data: TicketId, type: int}
      - {name: process, from: params, data: process, type: int}
      - {name: state, from: data, data: State}
      - {name: created, from: data, data: Created, type: timestamp}
