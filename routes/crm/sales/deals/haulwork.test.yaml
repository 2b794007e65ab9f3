contract:
  min_rows: 0  # a quiet day changes no deal
  unique: [id]
  accepted_values: {stage: [open, won, lost]}

live:
  redact: [owner.email]

scenarios:
  overlapping_window:
    env: {CRM_KEY: example-key}
    window: {start: 2026-07-09, end: 2026-07-10}
    setup: [earlier_window.sql]
    fakes:
      - path: /deals
        query: {cursor: page-2}
        reply:
          json:
            deals:
              - {id: 103, title: Pallet wrap, stage: open, amount: null, owner: null, updated: 2026-07-09T16:45:00Z}
            next_cursor: null
      - path: /deals
        query: {updated_since: 2026-07-09T00:00:00.000000Z, updated_until: 2026-07-10T00:00:00.000000Z, limit: 2}
        headers: {X-Api-Key: example-key}
        reply:
          json:
            deals:
              - {id: 101, title: Warehouse shelving, stage: won, amount: 18250.50, owner: {email: north@example.com}, updated: 2026-07-09T08:00:00Z}
              - {id: 102, title: Dock doors, stage: open, amount: 7400, owner: {email: south@example.com}, updated: 2026-07-09T12:30:00+02:00}
            next_cursor: page-2
    expect:
      requests: 2
      rows:
        - {id: 90, stage: lost, amount: null, updated: 2026-07-08T11:00:00Z}
        - {id: 101, stage: won, amount: 18250.50, updated: 2026-07-09T08:00:00Z}
        - {id: 102, stage: open, amount: 7400, updated: 2026-07-09T10:30:00Z}
        - {id: 103, stage: open, amount: null, updated: 2026-07-09T16:45:00Z}

  deletions_and_a_late_record:
    given: [crm.sales.deals::overlapping_window]
    window: {start: 2026-07-10, end: 2026-07-11}
    fakes:
      - path: /deals
        reply:
          json:
            deals:
              - {id: 102, deleted: true, updated: 2026-07-10T09:00:00Z}
              - {id: 101, title: Warehouse shelving, stage: open, amount: 18000, owner: null, updated: 2026-07-08T09:00:00Z}
            next_cursor: null
    expect:
      rows:
        - {id: 90, stage: lost}
        - {id: 101, stage: won}  # its record is older than its row
        - {id: 103, stage: open}

  quiet_day:
    fakes:
      - path: /deals
        reply: [{status: 429, headers: {Retry-After: 30}}, {json: {deals: [], next_cursor: null}}]
    expect: {requests: 2, rows: []}
