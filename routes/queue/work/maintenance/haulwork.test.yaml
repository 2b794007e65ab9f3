scenarios:
  switched_off:
    fakes:
      - path: https://login.example.com/token
        reply: {json: {access_token: example-token}}
      - path: /processes/4/maintenance
        method: PUT
        json: {Enabled: false}
        reply: {status: 204}
      - path: /processes/4/maintenance
        reply: {json: {Enabled: false}}
    expect:
      rows: [{process: 4, in_maintenance: false}]
