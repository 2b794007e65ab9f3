contract:
  not_null: [id, name]
  unique: [[name, city]]

scenarios:
  happy:
    env: {REGISTER_USER: reader, REGISTER_PASSWORD: let-me-in}
    fakes:
      - path: /schools
        query: {lang: et}
        headers: {Accept: application/json, Authorization: Basic cmVhZGVyOmxldC1tZS1pbg==}
        reply: {file: data/reply.json}
    expect:
      rows:
        - {id: 17, name: Männiku Põhikool, kind: basic, city: Tartu, founded: 1964-09-01, languages: [et]}
        - {id: 18, name: Sadama Gümnaasium, kind: secondary, city: Pärnu, founded: null, languages: [et, en]}
        - {id: 23, name: Järve Ametikool, kind: vocational, city: null, founded: 2003-08-15, languages: []}

  second_night:
    given: ["edu.register.schools::happy"]
    fakes:
      - path: /schools
        reply:
          json:
            - {id: 18, name: Sadama Kool, kind: basic, address: {city: Pärnu}, founded: null, languages: [et]}
            - {id: 31, name: Nõmme Kool, kind: basic, address: {city: Tallinn}, founded: null, languages: [et]}
    expect:
      rows:
        - {id: 17, name: Männiku Põhikool}
        - {id: 18, name: Sadama Kool, kind: basic}
        - {id: 23, name: Järve Ametikool}
        - {id: 31, name: Nõmme Kool}

  busy_register:
    fakes:
      - path: /schools
        reply: [{status: 503}, {error: timeout}, {file: data/reply.json}]
    expect: {requests: 3, row_count: 3}

  wrong_password:
    fakes:
      - path: /schools
        reply: {status: 401, json: {error: unknown user}}
    expect:
      error: {action: 1, match: "401"}
