live:
  setup: [seed.sql]

scenarios:
  one_never_inspected:
    env: {INSPECTORATE_TOKEN: example-token}
    setup: [seed.sql]
    fakes:
      - path: /schools/17/inspection
        headers: {Authorization: Bearer example-token}
        reply: {json: {pupils: {total: 412}, score: "4,5", accessible: "Y"}}
      - path: /schools/18/inspection
        reply: {status: 404}
      - path: /schools/{id}/inspection
        reply: {json: {pupils: {total: "96"}, score: 3.8, accessible: false}}
    expect:
      failed_params: [{school: 18}]
      rows:
        - {school_id: 17, pupils: 412, score: 4.5, accessible: true}
        - {school_id: 23, pupils: 96, score: 3.8, accessible: false}
