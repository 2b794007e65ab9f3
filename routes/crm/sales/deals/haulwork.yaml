# The deals that changed or were deleted in the run's window. Rows merge on the deal's id.
actions:
  - do: restapi
    api_source:
      api: crm
      path: /deals
      params:
        updated_since: "{{ start_timestamp }}"
        updated_until: "{{ end_timestamp }}"
      records_path: deals
      pagination:
        type: cursor
        cursor_path: next_cursor
        limit: 2
    single_destination: {file: deals.json}

  - do: json
    origin: {file: deals.json}
    pkcols: [id]
    deleted: deleted  # such a record has only its id and its time
    newest: updated  # so a window that is loaded late, or again, undoes no later change
    cols:
      - {name: id, from: data, data: id, type: int}
      - {name: title, from: data, data: title}
      - {name: stage, from: data, data: stage}
      - {name: amount, from: data, data: amount, type: decimal}
      - {name: owner_email, from: data, data: owner.email}
      - {name: updated, from: data, data: updated, type: timestamptz}
