scenarios:
  token_expires_halfway:
    setup: [yesterday.sql]
    fakes:
      - path: https://login.example.com/token
        form: {grant_type: client_credentials}
        reply: [{json: {access_token: first-token}}, {json: {access_token: second-token}}]
      - path: /stations/1/reserved
        reply: {json: {StepName: Read invoice, Jobs: [{JobId: 501, TicketId: 61}, {JobId: 502, TicketId: 62}]}}
      - path: /stations/2/reserved
        headers: {Authorization: Bearer first-token}
        reply: {status: 401}
      - path: /stations/2/reserved
        reply: {json: {StepName: Book payment, Jobs: []}}
    expect:
      requests: 5
      rows:
        - {job_id: 501, ticket_id: 61, step: Read invoice, station: 1}
        - {job_id: 502, ticket_id: 62, step: Read invoice, station: 1}
