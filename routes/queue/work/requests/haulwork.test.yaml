x-login: &login
  path: https://login.example.com/token
  reply: {json: {access_token: example-token}}

scenarios:
  two_pages:
    window: {start: 2026-07-09, end: 2026-07-10}
    fakes:
      - *login
      - path: /tickets/search
        query: {pageNumber: 1, pageSize: 100}
        json: {Processes: [4], States: [waiting, failed], Since: 2026-07-09}
        reply: {json: {Tickets: [{TicketId: 61, State: waiting, Created: 2026-07-09T06:12:40.125}]}}
      - path: /tickets/search
        query: {pageNumber: 2}
        reply: {json: {Tickets: [{TicketId: 62, State: failed, Created: 2026-07-09T07:00:00}]}}
      - path: /tickets/search
        reply: {json: {Tickets: []}}
    expect:
      rows:
        - {ticket_id: 61, process: 4, state: waiting, created: 2026-07-09 06:12:40.125}
        - {ticket_id: 62, process: 4, state: failed, created: 2026-07-09 07:00}

  filter_refused:
    fakes:
      - *login
      - path: /tickets/search
        reply:
          status: 400
          json: {Message: Invalid filter, Details: {States: [the state failed cannot be searched]}}
    expect:
      error: {action: 1, match: the state failed cannot be searched}
